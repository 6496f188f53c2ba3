from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from gon import GonError
from gon.data import Frame, read
from gon.data.masks import apply_mask, match_masks
from tests.data.samples import GRAY, RGB, make_pixels, save_image

OBSERVED = make_pixels(*GRAY.shape) < 128
LEVELS = OBSERVED.astype(np.uint8)


def get_observed(source, mask):
    return ~apply_mask(read(source, frame=Frame((1, *GRAY.shape))), mask).take()[:, 0].isnan()


@pytest.mark.parametrize(
    "pixels",
    [
        OBSERVED,
        LEVELS,
        LEVELS.astype(np.uint16),
        np.dstack([255 * LEVELS, 0 * LEVELS + 255]),
        np.dstack([RGB, 255 * LEVELS]),
        np.dstack([0 * RGB + 255, 255 * LEVELS]),
        np.dstack([0 * RGB, 255 - 255 * LEVELS]),
    ],
    ids=["1-bit", "0 and 1", "16-bit", "opaque", "erased", "white layer", "black layer"],
)
def test_mask_image_encodings(pixels):
    save_image("mask.png", pixels)
    assert_array_equal(get_observed(GRAY, "mask.png")[0], OBSERVED)


def test_mask_arrays_apply_to_all_or_to_each():
    images, masks = np.stack([GRAY, GRAY]), np.stack([OBSERVED, ~OBSERVED])
    np.save("masks.npy", 255 * masks)
    assert_array_equal(get_observed(images, OBSERVED), [OBSERVED, OBSERVED])
    for mask in masks, masks[:, None], "masks.npy":
        assert_array_equal(get_observed(images, mask), masks)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(0 * GRAY, "must be white"), (GRAY, "must be white"), (LEVELS[:4], "is 4x24, but 0 is 16x24")],
)
def test_invalid_mask_image_raises(pixels, message):
    save_image("mask.png", pixels)
    with pytest.raises(GonError, match=rf"mask\.png {message}"):
        get_observed(GRAY, "mask.png")


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (make_pixels(3, 4, 5) < 128, "per example or per channel"),
        (np.ones((2, 2)), "does not fit"),
        (np.full((4, 5), 0.5), "must be 1"),
    ],
)
def test_invalid_mask_array_raises(mask, message):
    with pytest.raises(GonError, match=message):
        apply_mask(read(torch.rand(3, 3, 4, 5)), mask)


def test_mask_directory_is_matched_by_name():
    for name, observed in ("a", OBSERVED), ("a1", ~OBSERVED):  # with the suffix, a1 sorts first
        save_image(f"images/{name}.png", GRAY)
        save_image(f"masks/{name}_mask.png", observed)
    assert_array_equal(get_observed("images", "masks"), [OBSERVED, ~OBSERVED])
    Path("masks/a1_mask.png").rename("masks/other.png")
    with pytest.raises(GonError, match=r"same name for a1\.png"):
        get_observed("images", "masks")


@pytest.mark.parametrize(
    ("names", "mask_names", "expected"),
    [
        (["a/1.jpg", "b/1.jpg"], ["b/1_mask.png", "a/1_mask.png"], [1, 0]),
        (["a/1.jpg", "b/1.jpg"], ["a/1.png"], [0, None]),
        (["a/1.jpg", "b/1.jpg"], ["1.png"], [0, 0]),
        (["images/1.jpg"], ["labels/1.png"], [0]),
        (["1.jpg"], ["a/1.png", "b/1.png"], [None]),
        (["a.tif#1", "a.tif#2"], ["a_mask.tif#2", "a_mask.tif#1"], [1, 0]),
    ],
)
def test_repeated_stems_match_by_subdirectory(names, mask_names, expected):
    assert match_masks(names, mask_names) == expected
