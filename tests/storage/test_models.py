import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import gon


def make_custom_decoder():
    return nn.Sequential(
        nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 36), nn.Sigmoid(), nn.Unflatten(1, (1, 6, 6))
    )


@pytest.mark.parametrize("kind", ["gaussian", "mixture", "flow"])
def test_model_round_trips(kind):
    model, images = gon.GON((2, 6, 7), 8, 8, 2, grid=2, low=-1, high=3), torch.rand(30, 2, 6, 7)
    gon.fit_prior(model, images, kind, steps=3, batch_size=4)
    gon.save(model, "model.safetensors")
    state = torch.get_rng_state()
    loaded = gon.load("model.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    assert loaded.config == model.config
    assert torch.equal(loaded.encode(images), model.encode(images))
    assert torch.equal(loaded.sample(3, 0), model.sample(3, 0))


def test_custom_decoder_trains_and_loads():
    images = torch.rand(40, 1, 1, 1).expand(-1, 1, 6, 6)
    model = gon.train(
        images,
        "run",
        decoder=make_custom_decoder(),
        latent_dim=4,
        steps=150,
        lr=0.03,
        prior="gaussian",
    )
    assert gon.evaluate(model, images)["mse"] < 0.1 * images.var()
    assert_close(
        gon.load("run", decoder=make_custom_decoder()).reconstruct(images),
        model.reconstruct(images).cpu(),
    )
    with pytest.raises(gon.GonError, match="decoder="):
        gon.load("run")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_invalid_model_file_raises_and_runs_no_code(digits_run):
    valid = (digits_run / "model.safetensors").read_bytes()
    with safetensors.safe_open(digits_run / "model.safetensors", "pt") as file:
        header = json.loads(file.metadata()["gon"])
    tensors = safetensors.torch.load(valid)

    def edit_header(**changes):
        return safetensors.torch.save(tensors, {"gon": json.dumps(header | changes)})

    torch.save(Payload(), "pickle")
    for content, message in [
        (valid[:-100], "damaged"),
        (b"", "damaged"),
        (Path("pickle").read_bytes(), "damaged"),
        (safetensors.torch.save(tensors), "gon did not write it"),
        (edit_header(format=99), "newer"),
        (edit_header(config=header["config"] | {"width": 10**7}), "limit"),
        (edit_header(config=header["config"] | {"width": 64}), "damaged"),
        (
            edit_header(config=header["config"] | {"decoder": "unregistered", "anchors": [0]}),
            "import it first",
        ),
    ]:
        Path("bad.safetensors").write_bytes(content)
        with pytest.raises(gon.GonError, match=f"bad.safetensors.*{message}"):
            gon.load("bad.safetensors")
    Path("run").mkdir()
    shutil.copy("pickle", "run/resume.pt")
    with pytest.raises(gon.GonError, match="damaged"):
        gon.train(out="run", resume=True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "field", ["config.inner_steps", "config.depth", "prior.sizes.depth", "prior.sizes.steps"]
)
def test_huge_count_in_header_raises(field):
    model = gon.GON((1, 8), 4, 8, 2)
    gon.fit_prior(model, torch.rand(20, 8), "flow", steps=1, batch_size=4)
    gon.save(model, "model.safetensors")
    with safetensors.safe_open("model.safetensors", "pt") as file:
        header = section = json.loads(file.metadata()["gon"])
    *parents, name = field.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = 10**9
    tensors = safetensors.torch.load_file("model.safetensors")
    safetensors.torch.save_file(tensors, "bad.safetensors", {"gon": json.dumps(header)})
    with pytest.raises(gon.GonError, match=r"bad\.safetensors.*1,?024"):
        gon.load("bad.safetensors")
