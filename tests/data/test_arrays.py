import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gon import GonError
from gon.config import Reading
from gon.data import Frame, read
from gon.data.arrays import restore_layout, to_channels_first
from tests.data.samples import make_pixels, make_sines


@pytest.mark.parametrize(
    ("sizes", "layout", "shape"),
    [
        ((5, 30), None, (1, 30)),
        ((5, 8, 9), None, (1, 8, 9)),
        ((5, 3, 8, 9), None, (3, 8, 9)),
        ((5, 8, 9, 3), None, (3, 8, 9)),
        ((5, 1, 4, 4), None, (1, 4, 4)),
        ((5, 6, 7, 8, 2), None, (2, 6, 7, 8)),
        ((5, 2, 30), None, (2, 30)),
        ((5, 30, 3), None, (3, 30)),
        ((5, 8, 30), "NCL", (8, 30)),
        ((5, 6, 7, 8), "ndhw", (1, 6, 7, 8)),
        ((8, 9, 5), "HWN", (1, 8, 9)),
    ],
)
def test_layout_is_inferred_or_given(sizes, layout, shape):
    signals = read(np.zeros(sizes), Reading(layout=layout))
    assert (len(signals), signals.shape) == (5, shape)


@pytest.mark.parametrize(
    ("sizes", "channels", "layout"),
    [
        ((8, 9), 1, "HW"),
        ((8, 9, 1), 1, "HWC"),
        ((2, 8, 9), 1, "NHW"),
        ((3, 8, 9), 3, "CHW"),
        ((2, 4, 4, 3), 3, "NHWC"),
    ],
)
def test_model_shape_selects_layout(sizes, channels, layout):
    assert read(np.zeros(sizes), frame=Frame((channels, 8, 9))).source_format.layout == layout


@pytest.mark.parametrize(
    ("sizes", "shape", "message"),
    [
        ((2, 3, 8, 8), (1, 8, 8), "3 channels.*takes 1"),
        ((2, 8, 8, 3), (1, 8, 8), "3 channels.*takes 1"),
        ((32, 5), (1, 32), "--layout NL or LN"),
        ((5,), (1, 8, 8), "with 2 axes"),
    ],
)
def test_array_must_match_model(sizes, shape, message):
    with pytest.raises(GonError, match=message):
        read(np.zeros(sizes), frame=Frame(shape))


@given(st.sampled_from(["NL", "L", "NCL", "HWC", "NCHW", "NDHWC"]).flatmap(st.permutations))
def test_layout_round_trip(letters):
    values, layout = torch.rand(*range(2, 2 + len(letters))), "".join(letters)
    restored = restore_layout(to_channels_first(values, "array", layout, None), layout)
    assert torch.equal(restored, values)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, ">f8", np.float16, np.uint16, bool])
def test_any_dtype_and_order_is_memory_mapped(dtype):
    values = np.asfortranarray(make_pixels(4, 5, 6, 3).astype(dtype))
    np.save("data.npy", values)
    signals = read("data.npy")
    assert isinstance(signals.values, np.memmap)
    expected = values.transpose(0, 3, 1, 2).astype(np.float32) / (255 if dtype is np.uint8 else 1)
    assert_close(signals.take().numpy(), expected)


def test_masked_array_has_gaps():
    signals = read(np.ma.masked_array([[1, 1e20], [3, 4]], [[0, 1], [0, 0]]))
    np.testing.assert_array_equal(signals.take()[:, 0], [[1, np.nan], [3, 4]])


def test_npz_labels_are_read():
    images = np.zeros((3, 5, 5))
    np.savez("one.npz", images=images, labels=["b", "a", "b"])
    assert (read("one.npz").labels.tolist(), read("one.npz").label_names) == ([1, 0, 1], ("a", "b"))
    np.savez("two.npz", x_train=images, y_train=[7, 8, 7], x_test=images[:2], y_test=[1, 2])
    assert read("two.npz", Reading(key="x_train")).label_names == ("7", "8")
    with pytest.raises(GonError, match=r"--key.*x_train"):
        read("two.npz")


def test_npz_time_axis_is_not_a_signal_or_label():
    np.savez("both.npz", x=np.tile(np.linspace(0, 1, 32), (120, 1)), y=make_sines())
    with pytest.raises(GonError, match="--key: x, y"):
        read("both.npz")
    np.savez("axis.npz", x=np.linspace(0, 1, 32), y=make_sines())
    for signals in read("both.npz", Reading(key="y")), read("axis.npz"):
        assert signals.labels is None
        np.testing.assert_allclose(signals.take()[:, 0], make_sines(), atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((5, 6, 7, 8)), "--layout"),
        (np.zeros((5, 3, 8, 3)), "--layout NCHW or NHWC"),
        (np.zeros(5), "1 to 3 axes"),
        (np.zeros((0, 4, 4)), "empty"),
        (np.zeros((2, 4), complex), "complex"),
        (np.array([[0, 1], [0, math.inf]]), "example 1, at position 1, contains an infinite"),
        (np.array([[0, 1], [1e300, 0]]), "example 1, at position 0, contains an infinite"),
        (np.array([[math.nan, 1], [0, 1]]), "example 0.*--gaps"),
        (np.array([{"a": 1}]), "not an array of numbers"),
    ],
)
def test_invalid_array_error_names_file(values, message):
    np.save("bad.npy", values)
    with pytest.raises(GonError, match=rf"bad\.npy.*{message}"):
        read("bad.npy")


@pytest.mark.parametrize("name", ["fake.npy", "fake.npz"])
def test_pickle_is_not_loaded(name):
    Path(name).write_bytes(pickle.dumps(np.zeros((3, 4))))
    with pytest.raises(GonError, match="not an array"):
        read(name)
