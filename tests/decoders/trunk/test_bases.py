import pytest
import torch
from torch.testing import assert_close

from gon.decoders.trunk.bases import CellTransform, OrthonormalBasis, make_lap
from gon.latents import Layout


@pytest.mark.parametrize("cell_length", [1, 2, 5, 8, 300])
def test_lapped_transform_is_orthonormal(cell_length):
    laps = [make_lap(cell_length), make_lap(4)]
    basis_rows = OrthonormalBasis(3, 4 * cell_length, rate=1).double()()
    transform = CellTransform(basis_rows, Layout((3 * cell_length, 8), (3, 2), 3), laps)
    rows = transform.synthesize(torch.eye(18).double())
    assert_close(rows.flatten(1) @ rows.flatten(1).T, torch.eye(18).double())
    assert_close(transform.analyze(rows), torch.eye(18).double())
