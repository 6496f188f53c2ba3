"""examples/minimal_gon.py is `--preset paper`."""

import pytest
import torch
from torch.testing import assert_close

import gon
from examples import minimal_gon
from gon.training.presets import choose_settings, make_problem


@pytest.fixture
def settings():
    return choose_settings(make_problem({"preset": "paper"}, (1, 28, 28), "cpu"))


@pytest.fixture
def float64():
    """So that the example's coordinates are computed in float64, not converted to it."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous_dtype)


def collect_tensors(model, select=lambda parameter: parameter.detach()):
    """`select` of each parameter of a gon.GON, under the example's parameter names."""
    siren = model.decoder.siren
    tensors = {
        name: select(parameter)
        for prefix, module in (("layers", siren.layers), ("head", siren.head))
        for name, parameter in module.named_parameters(prefix)
    }
    latent_columns = select(model.decoder.latent_weight)
    tensors["layers.0.weight"] = torch.cat([tensors["layers.0.weight"], latent_columns], 1)
    return tensors


def test_latents_loss_and_gradients_equal_the_presets(settings, digits, float64):
    model, example = gon.GON.from_config(settings.model).double(), minimal_gon.GON()
    example.load_state_dict(collect_tensors(model) | {"coordinates": example.coordinates})
    images, tolerance = digits[:3].double(), {"atol": 1e-10, "rtol": 0}
    assert_close(example.encode(images), model.encode(images), **tolerance)

    loss, expected_loss = example.compute_loss(images), model.loss(images)
    assert_close(loss, expected_loss, **tolerance)
    loss.backward()
    expected_loss.backward()
    gradients = {name: parameter.grad for name, parameter in example.named_parameters()}
    assert_close(gradients, collect_tensors(model, lambda parameter: parameter.grad), **tolerance)
    assert all(gradient.abs().max() > 1e-6 for gradient in gradients.values())


def test_hyperparameters_equal_the_presets(settings):
    config, recipe, schedule = settings.model, settings.recipe, settings.schedule
    assert config.latent_dim == minimal_gon.LATENT_DIM
    assert (config.width, config.depth) == (minimal_gon.WIDTH, minimal_gon.DEPTH)
    assert config.step_scale == minimal_gon.STEP_SCALE
    assert recipe.batch_size == minimal_gon.BATCH_SIZE
    assert (schedule.lr, schedule.steps) == (minimal_gon.LEARNING_RATE, minimal_gon.STEPS)
    assert (schedule.optimizer, schedule.decay) == ("adam", False)
    assert not (recipe.flip or recipe.shift or recipe.masks or recipe.points)


def test_initial_weight_ranges_equal_the_presets(settings):
    def measure_ranges(samples):
        tensors = {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}
        # The preset initializes the coordinates' columns and the latent's separately.
        tensors["coordinates"], tensors["latent"] = tensors["layers.0.weight"].tensor_split([2], -1)
        return {name: torch.stack(tensor.aminmax()) for name, tensor in tensors.items()}

    # 20 models give at least 5,120 values per tensor, whose extremes are within 0.5% of the bounds.
    actual = [dict(minimal_gon.GON().named_parameters()) for _ in range(20)]
    expected = [collect_tensors(gon.GON.from_config(settings.model)) for _ in range(20)]
    with torch.no_grad():
        assert_close(measure_ranges(actual), measure_ranges(expected), atol=0, rtol=0.005)
