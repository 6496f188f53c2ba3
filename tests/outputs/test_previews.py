import numpy as np
import pytest
import torch

import gon


def test_show_keeps_pixel_values(digits):
    image = gon.show(digits[:1].requires_grad_())
    np.testing.assert_array_equal(np.asarray(image)[::10, ::10], (255 * digits[0, 0]).round())
    assert image._repr_png_().startswith(b"\x89PNG")
    assert gon.show(digits[:6], columns=6).size == (514, 84)


@pytest.mark.parametrize(
    "shape", [(5, 1, 8, 8), (3, 8, 9), (8, 9, 3), (4, 2, 50), (4, 50), (50,), (2, 1, 5, 6, 7)]
)
def test_show_takes_any_signals_in_any_units(shape):
    signals = 1000 + 30 * torch.rand(shape)
    assert np.ptp(np.asarray(gon.show(signals))) > 200
