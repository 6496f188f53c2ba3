import pytest
import torch
from torch.testing import assert_close

import gon


def test_derivatives_match_closed_form():
    coords = torch.rand(4, 6, 2, dtype=torch.float64, requires_grad=True)
    x, y = coords.unbind(-1)
    values = torch.stack([x**3 * y, torch.sin(2 * x) + y**4], -1)
    gradients = [
        torch.stack([3 * x**2 * y, x**3], -1),
        torch.stack([2 * torch.cos(2 * x), 4 * y**3], -1),
    ]
    assert_close(gon.gradient(values, coords), torch.stack(gradients, -2))
    assert_close(gon.gradient(values[..., :1], coords), gradients[0])
    assert_close(gon.divergence(values, coords), (3 * x**2 * y + 4 * y**3)[..., None])
    laplacians = gon.laplacian(values, coords)
    assert_close(laplacians, torch.stack([6 * x * y, 12 * y**2 - 4 * torch.sin(2 * x)], -1))
    assert_close(
        gon.laplacian(laplacians, coords), torch.stack([0 * x, 24 + 16 * torch.sin(2 * x)], -1)
    )
    assert not gon.laplacian(3 * x + y, coords).any()
    with pytest.raises(gon.GonError, match="requires_grad"):
        gon.gradient(values, coords.detach())
