import math

import pytest
import torch
from torch.testing import assert_close

import gon
from gon import spectral


@pytest.mark.parametrize("factor", [1, 2])
def test_derivatives_are_exact_for_cosine(factor):
    def sample_wave(size):
        coords = gon.coordinate_grid(size, dtype=torch.float64).requires_grad_()
        y, x = math.pi * (coords.T + 1)
        return torch.cos(1.5 * y) * torch.cos(2 * x), coords

    signal = sample_wave((9, 12))[0].detach().view(1, 9, 12)
    fine = sample_wave((9 * factor, 12 * factor))
    assert_close(spectral.gradient_field(signal, factor).flatten(2)[0].T, gon.gradient(*fine))
    assert_close(spectral.laplacian_field(signal, factor).flatten(), gon.laplacian(*fine))
