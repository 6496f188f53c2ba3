import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from gon.priors.em import Components, _compute_pair_products, fit_components


@pytest.mark.parametrize(("modes", "min_count", "max_count"), [(1, 1, 1), (12, 12, 32)])
def test_component_count_is_chosen_on_held_out_examples(modes, min_count, max_count):
    points = 8 * torch.randn(modes, 6).repeat(480 // modes, 1) + torch.randn(480, 6)
    labels, is_held_out = torch.zeros(480, dtype=torch.long), torch.randperm(480) < 80
    components, _ = fit_components(points[None], torch.ones(6), labels, is_held_out, True, 0)
    assert min_count <= len(components.sizes) <= max_count and components.sizes.min() >= 10
    assert float(components.sizes.sum()) == pytest.approx(480)


def test_augmented_views_do_not_count_toward_component_size():
    points = torch.randn(8, 200, 3) + 50 * (torch.arange(200) < 4)[:, None]
    labels, is_held_out = torch.zeros(200, dtype=torch.long), torch.arange(200) >= 170
    assert fit_components(points, torch.ones(3), labels, is_held_out, True, 0)[0].means.max() < 25


@given(st.integers(1, 5), st.integers(1, 4))
def test_logits_match_gaussian_density(axes, count):
    factors = torch.randn(count, axes, axes).double()
    centers, points = torch.randn(count, axes).double(), torch.randn(7, axes).double()
    components = Components(
        torch.zeros(count), 1 + torch.rand(count).double(), centers, factors @ factors.mT
    )
    expected = MultivariateNormal(centers, components.get_covariances(2)).log_prob(points[:, None])
    constant = axes * math.log(2 * math.pi) / 2
    assert_close(
        components.compute_logits(_compute_pair_products(points), 2),
        expected + components.sizes.log() + constant,
    )
