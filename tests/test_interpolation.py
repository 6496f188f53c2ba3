import math

import pytest
import torch
from torch.testing import assert_close

import gon
from gon import interpolation


@pytest.mark.parametrize("method", ["spherical", "linear"])
@pytest.mark.parametrize("scales", [(1, 1), (1, -1), (1, 0), (0, 0), (2, -3), (1e-30, 1e30)])
def test_degenerate_pairs_interpolate_linearly(method, scales):
    start, end = (scale * torch.tensor([0.3, -1.0, 2.0]) for scale in scales)
    points = gon.interpolate(start, end, 5, method)
    assert torch.equal(points[0], start) and torch.equal(points[-1], end)
    assert_close(points[2], (start + end) / 2)


def test_spherical_path_has_linear_angle_and_norm():
    points = gon.interpolate(torch.tensor([1.0, 0]), torch.tensor([0, 4.0]), 4, "spherical")
    assert_close(points.norm(dim=1), torch.tensor([1.0, 2, 3, 4]))
    assert_close(points[:, 1].atan2(points[:, 0]), torch.linspace(0, math.pi / 2, 4))


def test_paths_and_corners_contain_keyframes():
    keyframes = torch.randn(4, 6)
    assert_close(interpolation.path(keyframes, 5)[::4], keyframes)
    loop = interpolation.path(keyframes, 5, "linear", loop=True)
    assert len(loop) == 16
    assert_close(loop[-2], (keyframes[-1] + keyframes[0]) / 2)
    assert_close(interpolation.corners(keyframes, 3)[[0, 2, 6, 8]], keyframes)


def test_variation_distance_increases_with_strength(trained_model, digits):
    latent = trained_model.encode(digits[:1])[0]
    distances = [
        (interpolation.variations(trained_model, latent, 20, s, 0) - latent).norm()
        for s in (0, 0.3, 0.9)
    ]
    assert distances[0] < 1e-5 < distances[1] < distances[2]


def test_relabeling_one_as_zero_increases_intensity(trained_model):
    one = trained_model.sample_latents(1, 0, label=1)[0]
    first, last = trained_model.render(interpolation.relabel(trained_model, one, 1, 0, steps=2))
    assert last.sum() > 1.5 * first.sum()


def test_graph_paths_and_corners_contain_keyframes(trained_model, digits):
    keyframes = trained_model.encode(digits[:4])
    loop = interpolation.path(keyframes, 4, trained_model.interpolate, loop=True)
    assert_close(loop[9:], trained_model.interpolate(keyframes[3], keyframes[0], 4)[:-1])
    square = interpolation.corners(keyframes, 3, trained_model.interpolate)
    assert_close(square[[0, 2, 6, 8]], keyframes)
    assert_close(square[:3], trained_model.interpolate(keyframes[0], keyframes[1], 3))


def test_invalid_endpoints_raise_and_missing_prior_warns(trained_model):
    with pytest.raises(gon.GonError, match=r"\(32,\), not \(2, 32\)"):
        trained_model.interpolate(torch.zeros(2, 32), torch.zeros(2, 32))
    with pytest.raises(gon.GonError, match="NaN"):
        trained_model.interpolate(torch.zeros(32), torch.full((32,), torch.nan))
    trained_model.prior = trained_model.run_directory = None  # a run directory would supply a prior
    with pytest.warns(UserWarning, match="cross-fade"):
        assert_close(
            trained_model.interpolate(torch.zeros(32), torch.ones(32), 3)[1].mean().item(), 0.5
        )


def test_directions_are_principal_axes_of_latents(trained_model):
    latents, directions = (
        trained_model.encode("mnist-sample:train"),
        interpolation.directions(trained_model, 3),
    )
    deviations = (latents @ directions.T / directions.square().sum(1)).std(0)
    assert_close(deviations, torch.ones(3), atol=0.1, rtol=0)
    assert_close(
        directions[0].norm(), torch.linalg.eigvalsh(latents.T.cov())[-1].sqrt(), atol=0, rtol=0.1
    )
