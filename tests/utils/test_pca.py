import pytest
import torch
from sklearn.decomposition import PCA
from torch.testing import assert_close

from gon.utils.pca import compute_pca


@pytest.mark.parametrize("shape", [(50, 12), (12, 50)])
def test_pca_matches_scikit_learn(shape):
    rows = torch.randn(shape, dtype=torch.float64)
    expected, actual = PCA(5).fit(rows), compute_pca(rows, 5)
    assert_close(
        actual.reconstruct(rows).numpy(), expected.inverse_transform(expected.transform(rows))
    )
    assert_close(actual.deviations.square().numpy(), expected.explained_variance_)
