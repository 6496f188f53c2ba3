import math

import numpy as np
import pytest
import tifffile

from gon import GonError
from gon.config import Reading
from gon.data import Frame, read
from gon.data.statistics import TARGET_STD, compute_statistics
from tests.data.samples import make_mixed_scales, make_pixels, make_sines, save_image

NOISE = np.random.default_rng(0).normal(size=(80, 200))
FIELDS = np.random.default_rng(0).random((6, 8, 8), np.float32)


def make_peaks(centers, width):
    return np.exp(-(((np.linspace(0, 1, 200) - centers) / width) ** 2))


def test_gaps_are_skipped():
    values = np.array([[-2, math.nan, math.nan], [4, 1, math.nan]])
    result = compute_statistics(read(values, Reading(gaps=True)))
    assert (result.low, result.high, result.centre) == pytest.approx((-2, 4, 1))
    assert result.spread == pytest.approx(math.sqrt(6) / TARGET_STD)
    assert result.missing_mask.tolist() == [[False, False, True]]


@pytest.mark.parametrize("size", [None, (5, 5)])
@pytest.mark.parametrize(
    ("values", "is_bounded"),
    [
        (make_pixels(6, 8, 8), True),
        (make_pixels(6, 8, 8) / np.float32(255), True),
        ((65535 * FIELDS).round() / 65535, True),
        (FIELDS > 0.5, True),
        (FIELDS, False),
        (FIELDS.round(2), False),
        (make_pixels(6, 8, 8).astype(float), False),
    ],
)
def test_only_quantized_levels_are_bounded(values, is_bounded, size):
    assert compute_statistics(read(values, frame=Frame(size=size))).bounded == is_bounded


def test_integer_image_files_are_bounded_and_float_files_are_not():
    save_image("a.png", (65535 * FIELDS[0]).astype(np.uint16))
    tifffile.imwrite("a.tif", FIELDS)
    assert compute_statistics(read("a.png", frame=Frame(size=(5, 5)))).bounded
    assert not compute_statistics(read("a.tif")).bounded


def test_each_channel_has_its_own_scale():
    values = np.stack([101325 + 500 * make_sines(), 0.5 + 0.3 * make_sines()], 1)
    result = compute_statistics(read(values))
    assert result.centre == pytest.approx(values.mean((0, 2)))
    assert result.spread == pytest.approx(values.std((0, 2)) / TARGET_STD, rel=1e-4)


@pytest.mark.parametrize(
    ("values", "scaling", "is_by_column"),
    [
        (make_sines(), "auto", False),
        (NOISE, "auto", False),
        ((75 + 10 * NOISE[:, :1]) * make_peaks(0.5, 0.03) + 0.1 * NOISE, "auto", False),
        (make_peaks(0.5 + 0.1 * NOISE[:, :1], 0.02), "auto", False),
        (make_mixed_scales(column_count=200), "auto", True),
        (NOISE[:, :3] * [500, 0.1, 5] + [1e5, 0.5, 20], "auto", True),
        (NOISE[:, :3] + [1000, 0, 20], "auto", True),
        (np.hstack([make_sines(), 1e3 * make_sines()]), "auto", True),
        (NOISE, "column", True),
        (make_mixed_scales(), "channel", False),
    ],
)
def test_columns_of_different_quantities_have_their_own_scales(values, scaling, is_by_column):
    assert isinstance(compute_statistics(read(values), scaling).spread, tuple) == is_by_column


def test_channels_of_mixed_scale_are_not_image_rows():
    values = make_sines(20, 40)[:, None] * np.logspace(0, 6, 8)[:, None]
    with pytest.raises(GonError, match="--layout NCL or NHW"):
        compute_statistics(read(values), "auto", True)


def test_offset_beyond_float32_precision_raises():
    with pytest.raises(GonError, match="subtract that offset"):
        compute_statistics(read(1e6 + make_sines()))


@pytest.mark.parametrize(("value", "count"), [(1e6, 1), (-9999, 1), (-999, 60)])
def test_outlier_raises_unless_declared_missing(value, count):
    values = make_sines()
    values[7 : 7 + count, 20] = value
    with pytest.raises(GonError, match=rf"example 7, at position 20, .*--missing {value:.0f}"):
        compute_statistics(read(values))
    result = compute_statistics(read(values, Reading(missing=value)))
    assert (result.low, result.high) == pytest.approx((-1, 1), abs=0.11)


def test_extreme_values_do_not_set_the_range():
    values = make_sines(200)
    values[[3, 50, 90], [4, 9, 20]] = 40, 60, -50
    result = compute_statistics(read(values))
    assert (result.low, result.high) == pytest.approx((-7, 7), abs=1.01)


def test_rare_value_in_a_constant_column_is_in_range_in_any_row():
    for row in range(20):
        values = np.c_[make_mixed_scales(20, 4), 500 * (np.arange(20) == row)]
        assert compute_statistics(read(values)).high[-1] >= 500
