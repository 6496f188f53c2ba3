from dataclasses import asdict

import numpy as np
import pytest
import torch

from gon import GonError
from gon.config import ModelConfig
from gon.data import Frame, read
from gon.data.scaling import check_units
from gon.data.statistics import compute_statistics
from tests.data.samples import make_mixed_scales, make_sines

DIGITS = read("mnist-sample").take(slice(50))
CELSIUS = 20 + 5 * make_sines()


def check_input(training_values, values, **options):
    fields = asdict(compute_statistics(read(training_values)))
    del fields["missing_mask"]
    config = ModelConfig(**fields)
    check_units(read(values, frame=Frame(config.shape)), config, **options)


@pytest.mark.parametrize("count", [1, 50])
@pytest.mark.parametrize(
    ("values", "actual_range"),
    [
        (2 * DIGITS - 1, "-1 to 1"),
        ((DIGITS - 0.13) / 0.31, "-0.4194 to 2.806"),
        (255 * DIGITS, "0 to 255"),
        (DIGITS / 255, "0 to 0.003922"),
    ],
)
def test_images_in_other_units_raise(values, actual_range, count):
    with pytest.raises(GonError, match=f"from {actual_range}, but .* from 0 to 1"):
        check_input(DIGITS, values[:count])


@pytest.mark.parametrize("spikes", [False, True])
@pytest.mark.parametrize("values", [CELSIUS + 273.15, 1.8 * CELSIUS + 32, CELSIUS / 1000])
def test_measurements_in_other_units_raise(values, spikes):
    with pytest.raises(GonError, match="trained on values from 15 to 25"):
        check_input(CELSIUS, values, spikes=spikes)


def test_pixels_raise_for_a_model_of_0_to_255():
    levels = (255 * DIGITS).round()
    with pytest.raises(GonError, match=r"from 0 to 1, but .* from 0 to 260"):
        check_input(levels.long(), levels.byte())


def test_noisy_blank_and_dim_images_are_accepted(capsys):
    for values in 0 * DIGITS, 0 * DIGITS + 1, DIGITS / 4:
        check_input(DIGITS, values)
    assert not capsys.readouterr().err
    check_input(DIGITS, DIGITS + 0.15 * torch.randn_like(DIGITS))
    assert "results are clamped" in capsys.readouterr().err


def test_outlier_raises_unless_spikes_are_expected():
    values = make_sines()
    values[3, 5] = -9999
    check_input(make_sines(), values, spikes=True)
    with pytest.raises(GonError, match="example 3, at position 5, contains the outlier -9999"):
        check_input(make_sines(), values)


def test_separately_scaled_columns_fix_length_and_units():
    values = make_mixed_scales()
    with pytest.raises(GonError, match="scales 12 columns separately"):
        check_input(values, values[:, :6])
    with pytest.raises(GonError, match="in column 2"):
        check_input(values, values * np.where(np.arange(12) == 2, 1000, 1))
