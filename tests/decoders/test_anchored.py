"""The anchored SIREN and its basis, against a reference that shares only their weights."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gon
from gon.decoders.anchor_basis import AnchorBasis
from gon.optimization.backend import Backend
from gon.utils.pca import compute_pca
from tests.helpers import assert_relative_error, compute_loss_and_gradients, make_gaussian_images

CASES = {
    "global": {"shape": (1, 10, 8), "latent_dim": 5, "anchors": 2},
    "one anchor": {"shape": (3, 5, 6), "latent_dim": 4, "anchors": 1},
    "overhanging anchors": {"shape": (2, 7, 10), "latent_dim": 4, "anchors": (2, 4)},
    "first layer": {"shape": (1, 8, 8), "latent_dim": 3, "anchors": 2, "join": "first"},
    "grid": {"shape": (3, 8, 12), "latent_dim": 12, "grid": (2, 3), "anchors": 1},
    "overhanging grid": {"shape": (1, 7, 10), "latent_dim": 12, "grid": (2, 3), "anchors": (1, 2)},
    "1-D": {"shape": (2, 19), "latent_dim": 8, "grid": 4, "anchors": 1},
    "volume": {"shape": (1, 4, 6, 3), "latent_dim": 4, "grid": (1, 2, 1), "anchors": (2, 1, 3)},
    "l1": {"shape": (1, 6, 6), "latent_dim": 3, "anchors": 2, "loss": "l1"},
    "two steps": {"shape": (1, 6, 6), "latent_dim": 4, "anchors": 2, "inner_steps": 2},
}


def build_model(settings, count=3):
    model = gon.GON(**{"width": 9, "depth": 3, "step_scale": 0.4} | settings).double()
    with torch.no_grad():
        model.decoder.skip_bias.normal_()
        model.decoder.input_gain.uniform_(0.5, 2)
    return model, torch.rand(count, *settings["shape"], dtype=torch.float64)


def compute_reference_basis(axis_length, anchor, anchor_count, spacing, is_mirrored):
    """(points, functions) for one anchor along one axis."""
    overlap = min(2, spacing / 2)
    padding, covered = math.ceil(overlap), anchor_count * spacing
    length = spacing + 2 * padding

    def compute_ramp(offset):
        fraction = min(1, max(0, (offset + overlap) / (2 * overlap)))
        return math.sin(math.pi / 2 * math.sin(math.pi / 2 * fraction) ** 2)

    def evaluate_function(position, order):
        offset = position - anchor * spacing
        offset = spacing - offset if is_mirrored else offset
        cosine = math.cos(math.pi * order * (offset + padding) / length)
        return (
            compute_ramp(offset)
            * compute_ramp(spacing - offset)
            * cosine
            * math.sqrt((1 + bool(order)) / length)
        )

    positions = [index + 0.5 + (covered - axis_length) // 2 for index in range(axis_length)]
    rows = [
        [
            sum(evaluate_function(image, k) for image in (p, -p, 2 * covered - p))
            for k in range(length)
        ]
        for p in positions
    ]
    return torch.tensor(rows, dtype=torch.float64)


def decode_reference(model, latents):
    """Anchor by anchor, with the coordinates concatenated with the latent."""
    config, decoder, output = model.config, model.decoder, 0
    codes = latents.view(len(latents), *config.grid, -1)
    anchors = list(itertools.product(*map(range, config.anchors)))
    skips = (decoder.skip_gain * decoder.skip_weight).view(len(decoder.skip_bias), -1)
    per_anchor = [*zip(anchors, skips.chunk(len(anchors)), decoder.skip_bias.chunk(len(anchors)))]
    for cell, (anchor, skip, bias) in itertools.product(
        itertools.product(*map(range, config.grid)), per_anchor
    ):
        neighbor_indices = [[i - 1, i, i + 1] if n > 1 else [0] for i, n in zip(cell, config.grid)]
        neighbors = [
            codes[:, *index]
            if all(0 <= i < n for i, n in zip(index, config.grid))
            else 0 * codes[:, *cell]
            for index in itertools.product(*neighbor_indices)
        ]
        scaled_neighbors = torch.cat([code * decoder.input_gain for code in neighbors], 1)
        coords = [2 * i / n - 1 for i, n in zip(anchor, config.anchors)]
        hidden = latents.new_tensor(coords).expand(len(latents), -1)
        latent_weights = decoder.latent_weight.split(config.width)
        for layer, latent_weight in itertools.zip_longest(decoder.siren.layers, latent_weights):
            weight = layer.weight
            if latent_weight is not None:
                hidden = torch.cat([hidden, scaled_neighbors], 1)
                weight = torch.cat([weight, latent_weight], 1)
            hidden = torch.sin(hidden @ weight.T + layer.bias)
        coefficients = decoder.output_gain * (decoder.siren.head(hidden) + bias)
        coefficients = coefficients + torch.cat(neighbors, 1) @ skip.T
        basis = torch.ones(1, 1, dtype=torch.float64)
        for length, cells, count, i, j in zip(
            config.size, config.grid, config.anchors, cell, anchor
        ):
            spacing = math.ceil(math.ceil(length / cells) / count)
            basis = basis.kron(
                compute_reference_basis(
                    length, i * count + j, cells * count, spacing, 2 * j >= count
                )
            )
        output = output + coefficients.unflatten(1, (config.shape[0], -1)) @ basis.T
    return output.unflatten(2, config.size)


def compute_reference_loss(model, images):
    """The loss and the latents, by the definition."""

    def compute_errors(latents):
        errors = (decode_reference(model, latents) - images).abs()
        return errors if model.config.loss == "l1" else errors.square()

    latents = images.new_zeros(len(images), model.config.latent_dim, requires_grad=True)
    for gain in [1, *model.encoder.gains]:
        (gradient,) = torch.autograd.grad(compute_errors(latents).sum(), latents, create_graph=True)
        latents = latents - gain * model.config.step_scale * gradient
    return compute_errors(latents).mean(), latents.detach()


@pytest.fixture(params=["dense", "banded"])
def basis_form(request, monkeypatch):
    if request.param == "banded":
        monkeypatch.setattr("gon.decoders.anchor_basis.MAX_DENSE_VALUES", 0)


@pytest.mark.parametrize("case", CASES)
def test_every_path_matches_reference(case, basis_form):
    model, images = build_model(CASES[case])
    loss, latents = compute_reference_loss(model, images)
    expected = compute_loss_and_gradients(loss, model)
    assert all(gradient.any() for gradient in expected)
    for options in {}, {"origin": "autograd"}, {"backend": Backend()}:
        assert_relative_error(
            compute_loss_and_gradients(model.loss(images, **options), model), expected, 1e-10
        )
    assert_relative_error([model.encode(images)], [latents], 1e-10)


@given(
    st.lists(st.tuples(*[st.integers(1, 3)] * 3, st.booleans()), min_size=1, max_size=2),
    st.integers(1, 2),
)
def test_any_shape_matches_reference(axes, channels):
    torch.manual_seed(0)
    grid, anchors, _, _ = zip(*axes)
    size = [n * a * spacing - (short and n > 1 and spacing > 1) for n, a, spacing, short in axes]
    settings = {"grid": grid, "anchors": anchors, "latent_dim": 2 * math.prod(grid), "depth": 2}
    model, images = build_model(settings | {"shape": (channels, *size)}, count=2)
    expected = compute_loss_and_gradients(compute_reference_loss(model, images)[0], model)
    assert_relative_error(compute_loss_and_gradients(model.loss(images), model), expected, 1e-10)


def test_chunked_network_matches_reference(monkeypatch):
    monkeypatch.setattr("gon.decoders.siren.get_activation_budget", lambda device: 20)
    model, images = build_model(CASES["overhanging anchors"])
    expected = compute_loss_and_gradients(compute_reference_loss(model, images)[0], model)
    assert_relative_error(compute_loss_and_gradients(model.loss(images), model), expected, 1e-10)


@pytest.mark.parametrize("case", ["global", "grid"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_gradients_match_reference(device, case, request):
    if device == "cuda":
        request.getfixturevalue("real_gpu")
    model, images = build_model(CASES[case] | {"width": 32}, count=8)
    expected = compute_loss_and_gradients(compute_reference_loss(model, images)[0], model)
    model, images = model.to(device, torch.float32), images.to(device, torch.float32)
    loss = model.loss(images, backend=Backend(compile=device == "cuda", bfloat16=True))
    assert_relative_error(compute_loss_and_gradients(loss, model), expected, 0.05)


@pytest.mark.parametrize("case", CASES)
def test_basis_is_a_tight_frame(case, basis_form):
    model, images = build_model(CASES[case])
    basis = AnchorBasis(model.config)
    assert_close(basis.synthesize(basis.analyze(images, model.layout), model.layout), images)


@pytest.mark.parametrize("case", CASES)
def test_field_at_3x_interpolates_pixels(case, basis_form):
    model, images = build_model(CASES[case])
    latents, size = model.encode(images), model.config.size
    large = model.decode(latents, [3 * length for length in size])
    assert_close(large[:, :, *[slice(1, None, 3)] * len(size)], model.decode(latents))


@pytest.mark.parametrize("settings", [{"anchors": 4}, {"grid": 4, "anchors": 1}], ids=str)
@pytest.mark.parametrize("length", [32, 30])
def test_smooth_signal_has_no_seams_between_pixels(settings, length, basis_form):
    def sample_wave(count):
        y, x = gon.coordinate_grid((count, count), dtype=torch.float64).T
        return (1 + torch.sin(5 * x + 1) * torch.cos(7 * y)).view(1, 1, count, count)

    model = gon.GON((1, length, length), 16, 8, 2, **settings)
    pixels, size = sample_wave(length), (8 * length,) * 2
    field = model.decoder.basis.evaluate_between_pixels(pixels, model.layout, size)
    bicubic = torch.nn.functional.interpolate(pixels, size, mode="bicubic")
    errors, bicubic_errors = (item - sample_wave(8 * length) for item in (field, bicubic))
    # All three borders, away from the edges, where reflection flattens the slope.
    interior = ..., slice(48, -48), slice(48, -48)
    assert errors[interior].abs().max() < bicubic_errors[interior].abs().max() / 2


def test_decoder_is_smooth_at_origin():
    """No gate: near zero the output follows the Jacobian that the encoder uses."""
    model, images = build_model(CASES["global"])
    origin, direction = (
        model.decoder.shared_origin(model.layout),
        torch.randn(1, 5, dtype=torch.float64),
    )
    expected = origin.pullback(images) @ direction.T
    for scale in 1e-3, 1e-5, 1e-7:
        slope = (model.decode(scale * direction) - origin.output) / scale
        assert_close(images.flatten(1) @ slope.flatten(1).T, expected, rtol=0, atol=1e-2)


def test_training_starts_at_pca():
    images = make_gaussian_images(200, 12, 12).double()
    model = gon.GON((1, 12, 12), 6, 8, 2, anchors=2, step_scale=0.2).double()
    model.decoder.start(lambda count: [images], model.criterion, False)
    assert_close(model(images), compute_pca(images.flatten(1), 6).reconstruct(images))


def test_native_tiles_match_single_pass(monkeypatch):
    settings = {"shape": (1, 8, 8), "latent_dim": 8, "grid": 2, "anchors": 1, "native": True}
    model, image = build_model(settings)[0], torch.rand(1, 1, 43, 38, dtype=torch.float64)
    expected = model.reconstruct(image)
    monkeypatch.setattr("gon.resolution.TILE_POINTS", 100)
    assert_close(model.reconstruct(image), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"anchors": 3, "grid": 2}, "does not divide"),
        ({"anchors": 9}, "does not divide"),
        ({"anchors": (2, 0)}, "above 0 for every axis"),
        ({"anchors": -1}, "--anchors.* >= 0"),
        ({"anchors": 2, "decoder": "trunk"}, "needs --decoder siren"),
    ],
)
def test_invalid_anchors_raise(settings, message):
    with pytest.raises(gon.GonError, match=message):
        gon.GON((1, 8, 8), 4, **settings)
