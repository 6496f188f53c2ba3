import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal
from torch.testing import assert_close

import gon


def test_variational_model_samples_standard_normal(clusters):
    model = gon.GON((1, 8), 4, 16, 2, variational=True)
    gon.fit_prior(model, clusters, "normal")
    assert_close(model.sample_latents(20_000, 0).T.cov(), torch.eye(4), atol=0.05, rtol=0)
    with pytest.raises(gon.GonError, match="--variational"):
        gon.fit_prior(gon.GON((1, 8)), clusters, "normal")


@pytest.mark.parametrize("leading", [2, 4])
def test_log_prob_matches_torch_distributions(clusters, leading, monkeypatch):
    monkeypatch.setattr("gon.priors.mixture.LEADING_AXES", leading)
    model = gon.GON((1, 8), 4, 16, 2, labels=clusters.label_names, step_scale=10).double()
    gon.fit_prior(model, clusters, "mixture")
    prior, latents = model.prior, model.encode(clusters.take(slice(0, None, 90)))
    trailing = torch.eye(4 - leading)
    covariances = torch.stack(
        [
            torch.block_diag(scale @ scale.T, trailing)
            for scale in prior.scale_tril[prior.covariance_indices]
        ]
    )
    centers = torch.nn.functional.pad(prior.component_means, [0, 4 - leading])
    components = MultivariateNormal(
        prior.mean + centers @ prior.axes, prior.axes.T @ covariances @ prior.axes
    )
    label_weights = prior.weights * (prior.component_labels == torch.arange(2)[:, None])
    label_weights = label_weights / label_weights.sum(1, keepdim=True)
    for label, weights in (None, prior.frequencies @ label_weights), ("ends", label_weights[0]):
        density = MixtureSameFamily(Categorical(weights), components).log_prob(latents)
        is_likely = density > -20  # Categorical rounds a weight of zero up
        assert is_likely.sum() > 10
        assert_close(
            prior.log_prob(latents, label)[is_likely], density[is_likely], atol=1e-2, rtol=0
        )
