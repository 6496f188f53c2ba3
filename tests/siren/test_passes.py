import pytest
import torch

from gon.siren.passes import _compute_sinusoid, apply_linear
from tests.helpers import assert_relative_error


def test_onednn_product_matches_matmul(monkeypatch):
    monkeypatch.setattr("gon.siren.passes.PREFER_ONEDNN", True)
    rows, weight = torch.randn(30, 50, 48), torch.randn(40, 48, requires_grad=True)
    actual, expected = apply_linear(rows, weight), rows.double() @ weight.double().T
    assert "Mm" not in type(actual.grad_fn.next_functions[0][0]).__name__
    gradients = [torch.autograd.grad(item.square().sum(), weight)[0] for item in (actual, expected)]
    assert_relative_error([actual, gradients[0]], [expected, gradients[1]], 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float32, 3e-6)])
def test_polynomial_sinusoids_are_within_rounding(dtype, tolerance, monkeypatch):
    monkeypatch.setattr("torch.compiler.is_compiling", lambda: True)
    phase = torch.linspace(-20, 20, 10_001)
    for is_sine, exact in (True, phase.double().sin()), (False, phase.double().cos()):
        assert 0 < (_compute_sinusoid(phase, dtype, is_sine) - exact).abs().max() < tolerance
