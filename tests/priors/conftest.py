import pytest
import torch

import gon
from gon.data import read


@pytest.fixture
def clusters():
    """Two labels, of which the more frequent has two modes."""
    centers = torch.tensor([0.1, 0.5, 0.9]).repeat_interleave(600)
    values = centers[:, None, None] + 0.02 * torch.randn(1800, 1, 8)
    return read(values, gon.config.Reading(layout="NCL")).with_labels(
        ["middle" if c == 0.5 else "ends" for c in centers]
    )
