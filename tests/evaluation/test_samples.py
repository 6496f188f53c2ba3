import pytest
import torch

from gon.evaluation.samples import compute_coverage, compute_frechet_distance


def test_sample_scores_on_known_distributions():
    first, second = torch.randn(2, 4000, 4)
    assert compute_frechet_distance(first, 2 * second + 1) == pytest.approx(4 + 4, rel=0.05)
    assert compute_coverage(first / 10, second) > 0.9 > 0.1 > compute_coverage(second, first / 10)
