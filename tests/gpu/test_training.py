"""Training on a GPU: a real one if available, and otherwise a fake one."""

import gc
import math
import signal
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import gon
from gon.api.train import _choose_backend
from gon.config import Schedule
from gon.optimization.backend import Backend
from gon.optimization.step import Task
from gon.optimization.trainer import Trainer
from gon.storage.runs import Checkpoint
from gon.training.batches import BatchSampler
from tests.conftest import HAS_GPU
from tests.helpers import (
    TORCHRUN,
    get_default_settings,
    get_saved_step,
    interrupt_at,
    make_gaussian_images,
    start_python,
    wait_for_success,
)

SMALL_OPTIONS = {
    "steps": 8,
    "width": 16,
    "depth": 2,
    "batch_size": 8,
    "latent_dim": 8,
    "compile": "off",
}


class CustomModule(nn.Module):
    def __init__(self, transform=lambda latents: latents):
        super().__init__()
        torch.manual_seed(0)
        self.transform, self.layer = transform, nn.Linear(8, 120)

    def forward(self, latents):
        return self.layer(self.transform(latents)).sigmoid().view(-1, 1, 10, 12)


VARIANTS = {
    "global": {"points": 30},
    "paper": {"preset": "paper"},
    "grid": {"grid": (2, 4), "flip": True, "shift": 1},
    "crops": {"grid": (10, 12), "latent_dim": 120},
    "float32": {"precision": "float32"},
    "autograd": {"origin": "autograd"},
    "l1": {"loss": "l1"},
    "bce": {"loss": "bce"},
    "two steps": {"inner_steps": 2},
    "variational": {"variational": True},
    "masks and gaps": {"masks": True, "gaps": True},
    "two levels": {"grid": (2, 2), "global_dim": 4},
    "native": {"native": True, "latent_dim": None},
    "codec": {"quality": 3, "latent_dim": None},
    "siren": {"anchors": 2},
    "siren grid": {"decoder": "siren", "grid": (2, 4), "flip": True, "shift": 1},
    "pointwise siren": {"anchors": 0, "points": 30},
    "pointwise siren grid": {"anchors": 0, "grid": (2, 4)},
    "conv": {"decoder": "conv"},
    "custom": {"decoder": CustomModule},
    "flow": {"prior": "flow"},
    "flow of a grid": {"prior": "flow", "grid": (2, 2), "global_dim": 4},
    "flow of patches": {"prior": "flow", "latent_dim": 70, "grid": 1},
    "per-column scales": {"size": 6},
}


def get_flat_weights(module):
    return parameters_to_vector(module.parameters()).detach().cpu()


def load_last_weights(directory):
    """From the resume state, since the model file holds the best validated weights."""
    tensors = Checkpoint.load(Path(directory)).trainer.tensors
    return {name: tensor for name, tensor in tensors.items() if name.startswith("weights.")}


def assert_same_weights(first, second):
    """Bitwise on the fake GPU. On a real one, the order of atomic sums varies."""
    assert (
        get_flat_weights(first) - get_flat_weights(second)
    ).norm() <= 1e-2 * HAS_GPU * get_flat_weights(first).norm()


def train_without_finalization(signals, directory, **options):
    """The model after its last step. On the fake GPU, finalization takes most of a run's time."""
    options, models = SMALL_OPTIONS | options, []

    def interrupt_last_step(report, model):
        if report.step == options["steps"]:
            models.append(model)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gon.train(signals, directory, callback=interrupt_last_step, **options)
    return models[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_graph_replay_matches_eager_steps(gpu, variant, keep_last_weights, capsys):
    signals, options = (
        make_gaussian_images(30, 10, 12),
        SMALL_OPTIONS | {"steps": 3} | VARIANTS[variant],
    )
    if "gaps" in options:
        signals[:, :, 2, 3:7] = math.nan
    if variant == "per-column scales":
        signals = signals[:, 0, 0, :6] * 10 ** torch.arange(6)
    models, train_eagerly = [], gon.train if "prior" in options else train_without_finalization
    for mode, train in {"auto": gon.train, "off": train_eagerly}.items():
        options |= {"decoder": CustomModule()} if variant == "custom" else {}
        models.append(train(signals, mode, cuda_graph=mode, **options))
    output = models[0].reconstruct(signals) if variant == "codec" else models[0].sample(2, 0)
    assert output.is_cuda and output.isfinite().any()
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert_same_weights(*models)


def test_steps_are_replayed_unless_cuda_graph_is_off(driver):
    gon.train(
        make_gaussian_images(30, 6, 6),
        "off",
        cuda_graph="off",
        prior="flow",
        **SMALL_OPTIONS | {"steps": 1},
    )
    assert driver.replay_count == 0
    train_without_finalization(make_gaussian_images(30, 6, 6), "auto")
    assert driver.replay_count == SMALL_OPTIONS["steps"]


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_named_datasets_use_cuda_graph_and_bfloat16(gpu, name, data_root, run_cli, monkeypatch):
    monkeypatch.setattr(
        "gon.training.splits.split_validation", lambda s, _: (s.subsample(99), s.subsample(4))
    )
    run_cli("train", "--data", name, "--out", "run", "--steps", 2, "--batch-size", 2, "--width", 32)
    backend = Checkpoint.load(gon.storage.get_model_path("run").parent).backend
    assert backend.cuda_graph and backend.bfloat16 and gon.load("run").config.decoder == "siren"


@pytest.mark.parametrize("name", ["mnist-sample", "mnist", "cifar10"])
@pytest.mark.parametrize("preset_name", [None, "paper"])
def test_default_runs_do_not_compile(gpu, name, preset_name):
    options, device = {"preset": preset_name} if preset_name else {}, torch.device("cuda", 0)
    settings = get_default_settings(
        (3, 32, 32) if name == "cifar10" else (1, 28, 28), 50_000, "cuda", name, **options
    )
    backend = _choose_backend(
        gon.GON.from_config(settings.model).to(device), settings, options, None
    )
    assert backend.cuda_graph and not backend.compile


def test_dataset_larger_than_gpu_memory_is_streamed(driver):
    driver.memory, signals = 1000, make_gaussian_images(60, 6, 6)
    assert BatchSampler(gon.data.read(signals), 4, torch.device("cuda")).resident is None
    assert_same_weights(
        *(train_without_finalization(signals, mode, cuda_graph=mode) for mode in ("auto", "off"))
    )


@pytest.mark.parametrize(
    "transform",
    [lambda z: z * (1 + 0 * z.sum().item()), lambda z: z + torch.zeros(8).to(z.device)],
    ids=["item", "host copy"],
)
def test_uncapturable_step_falls_back_to_eager(gpu, transform, capsys):
    signals = make_gaussian_images(30, 10, 12)
    uncaptured = train_without_finalization(signals, "uncaptured", decoder=CustomModule(transform))
    assert "without a CUDA graph" in capsys.readouterr().err
    assert_same_weights(
        uncaptured, train_without_finalization(signals, "plain", decoder=CustomModule())
    )
    assert "without a CUDA graph" not in capsys.readouterr().err


def test_training_recovers_from_failure_during_capture(driver, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    signals, transform = make_gaussian_images(30, 10, 12), lambda z: z * (1 + 0 * z.sum().item())
    uncaptured = train_without_finalization(signals, "uncaptured", decoder=CustomModule(transform))
    assert "not permitted when stream is capturing" in capsys.readouterr().err
    assert_same_weights(
        uncaptured, train_without_finalization(signals, "plain", decoder=CustomModule())
    )


def test_graph_and_data_are_freed_without_garbage_collection(gpu, monkeypatch):
    references, initialize = [], BatchSampler.__init__
    monkeypatch.setattr(
        BatchSampler,
        "__init__",
        lambda sampler, *a: references.append(weakref.ref(sampler)) or initialize(sampler, *a),
    )
    gc.disable()
    try:
        gon.train(make_gaussian_images(30, 6, 6), "run", **SMALL_OPTIONS)
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()


def test_second_gpu_captures_on_its_own_stream(driver):
    signals = make_gaussian_images(30, 6, 6)
    models = [train_without_finalization(signals, f"run{n}", device=f"cuda:{n}") for n in (0, 1)]
    assert [model.device.index for model in models] == [0, 1]
    assert (driver.replay_count, driver.current_index) == (2 * SMALL_OPTIONS["steps"], 0)
    assert_same_weights(*models)


def test_run_resumes_on_either_device(gpu):
    signals = make_gaussian_images(30, 6, 6)
    for name in ("same", "other"):
        with pytest.raises(KeyboardInterrupt):
            gon.train(signals, name, callback=interrupt_at(1), **SMALL_OPTIONS)
    assert_same_weights(
        train_without_finalization(signals, "same", resume=True),
        train_without_finalization(signals, "uninterrupted"),
    )
    assert gon.train(signals, "other", resume=True, device="cpu").device.type == "cpu"
    assert get_saved_step("other") == SMALL_OPTIONS["steps"]


def test_training_preserves_gpu_rng_state(gpu):
    before, signals = torch.cuda.get_rng_state(), make_gaussian_images(30, 6, 6)
    model = gon.train(signals, "run", variational=True, **SMALL_OPTIONS)
    assert math.isfinite(gon.evaluate(model, signals)["elbo"])
    assert torch.equal(torch.cuda.get_rng_state(), before)


def make_scripted_trainer(prefetch, loss, steps):
    """A trainer of one weight, whose loss is the value that `prefetch` last wrote to `loss`."""
    module = nn.Linear(1, 1, bias=False).cuda()
    task = Task(module, tuple, lambda: loss + 0 * module.weight.sum(), prefetch)
    return Trainer(task, Schedule(1e-3, steps), Backend(cuda_graph=True))


def test_sigint_stops_before_next_report(gpu):
    def prefetch_slowly():
        time.sleep(0.06)
        if trainer.step == 4:
            signal.raise_signal(signal.SIGINT)

    trainer = make_scripted_trainer(prefetch_slowly, torch.ones((), device="cuda"), 1000)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert trainer.step == 5


@pytest.mark.parametrize(("bad_steps", "diverges"), [(10, False), (80, True)])
def test_divergence_threshold_matches_cpu(gpu, bad_steps, diverges):
    def prefetch():
        is_bad = 200 <= trainer.step < 200 + bad_steps
        loss.fill_(50 if is_bad else 1 if trainer.step == 0 else 0.1)

    loss = torch.ones((), device="cuda")
    trainer = make_scripted_trainer(prefetch, loss, 400)
    if diverges:
        with pytest.raises(gon.Diverged):
            trainer.run()
    else:
        trainer.run()
    assert (trainer.step == 400) != diverges


@pytest.mark.parametrize("supervise", ["values", "gradient", "laplacian"])
def test_fit_with_graph_matches_eager(gpu, supervise):
    options = {"steps": 4, "width": 8, "depth": 2, "batch_size": 32, "supervise": supervise}
    signal = make_gaussian_images(1, 9, 8)[0]
    networks = [gon.fit(signal, mode, cuda_graph=mode, **options) for mode in ("auto", "off")]
    assert_same_weights(*networks)
    assert math.isfinite(gon.fit_errors(networks[0], signal)["psnr"])


def test_custom_loss_is_optimized(gpu):
    def loss(network):
        x = torch.rand(16, 1, device="cuda", requires_grad=True)
        return (gon.gradient(network(x), x) - 1).square().mean()

    network = gon.Siren(1, 1, 8, 2, frequency=1).cuda()
    before = loss(network).item()
    gon.optimise(network, loss, steps=40, lr=2e-3)
    assert loss(network).item() < before / 2


RANK_SCRIPT = """
import os, torch.distributed as dist, gon
from tests.fake_cuda import fake_cuda
from tests.gpu.test_training import SMALL_OPTIONS

initialize, all_reduce, broadcast = dist.init_process_group, dist.all_reduce, dist.broadcast
dist.init_process_group = lambda backend: initialize({"nccl": "gloo"}[backend])
dist.all_reduce = lambda tensor: all_reduce(tensor.host)
dist.broadcast = lambda tensor, source: broadcast(tensor.host, source)
with fake_cuda() as driver:
    model = gon.train("data.npy", "two", precision="float32", **SMALL_OPTIONS)
    assert model.device.index == int(os.environ["RANK"])
    assert driver.replay_count == 2 * SMALL_OPTIONS["steps"] and model.sample(1).isfinite().all()
"""


def test_two_gpus_match_one(driver, tmp_path):
    np.save("data.npy", make_gaussian_images(30, 6, 6))
    (tmp_path / "ranks.py").write_text(RANK_SCRIPT)
    wait_for_success(start_python(*TORCHRUN, "ranks.py"))
    train_without_finalization("data.npy", "one", precision="float32")
    torch.testing.assert_close(*map(load_last_weights, ("two", "one")), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"grid": 4, "prior": "flow"}, {"preset": "paper"}], ids=str
)
def test_long_run_compiles_in_bfloat16_and_beats_pca(real_gpu, options, tmp_path, capsys):
    """The unmodified tuned preset, interrupted after it has chosen its backend."""

    options = {"preset": "tuned", "max_seconds": 600} | options
    with pytest.raises(KeyboardInterrupt):
        gon.train(out=tmp_path / "run", callback=interrupt_at(1500), **options)
    backend = Checkpoint.load(tmp_path / "run").backend
    assert backend.compile and backend.cuda_graph
    assert backend.bfloat16 == torch.cuda.is_bf16_supported(including_emulation=False)
    model = gon.train(out=tmp_path / "run", resume=True, steps=2000)
    assert "Training without" not in capsys.readouterr().err
    scores = gon.jobs.compare(model, tmp_path / "run")
    assert scores["sse"] < scores["baselines"]["pca"]["sse"]
