import signal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gon
from gon.optimization.trainer import Trainer
from tests.helpers import (
    TIMEOUT_SECONDS,
    get_saved_step,
    make_gaussian_images,
    make_train_arguments,
    start_training,
    wait_for_step,
)


def test_short_run_beats_pca(digits_run, trained_model):
    scores = gon.jobs.compare(trained_model, digits_run)
    assert scores["examples"] == 1000
    assert (
        scores["sse"]
        < 0.7 * scores["baselines"]["pca"]["sse"]
        < 0.2 * scores["baselines"]["mean"]["sse"]
    )


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((64,), {"layout": "NCL"}),
        ((6, 6, 6), {}),
        ((10, 13), {"grid": 3, "latent_dim": 18, "flip": True}),
        ((80, 72), {"shift": 0, "global_dim": 32, "steps": 15}),
        ((12, 12), {"decoder": "conv"}),
        ((12, 12), {"decoder": "siren"}),
        ((10, 13), {"decoder": "siren", "grid": 3, "latent_dim": 18, "lr": 1e-2, "steps": 200}),
        ((10, 13), {"anchors": 0, "grid": 3, "latent_dim": 18}),
        ((64,), {"decoder": "siren", "layout": "NCL"}),
        ((6, 6, 6), {"decoder": "siren"}),
        ((12, 12), {"origin": "autograd"}),
        ((12, 12), {"variational": True, "noise": 0.03}),
        ((12, 12), {"masks": True}),
        ((12, 12), {"loss": "l1"}),
        ((12, 12), {"inner_steps": 2}),
    ],
    ids=str,
)
def test_every_model_variant_learns_in_data_units(size, options, keep_last_weights):
    signals = 500 * make_gaussian_images(60, *size) - 100
    defaults = {"steps": 80, "lr": 3e-3, "width": 32, "depth": 2, "batch_size": 8}
    model = gon.train(signals, "run", **defaults | options)
    error = (model.reconstruct(signals).cpu() - signals).square().mean()
    assert error < 0.25 * signals.var(0).mean()
    low, high = model.sample(32, 0).quantile(torch.tensor([0.01, 0.995]).to(model.device))
    assert -250 < low < -50 and 200 < high < 600  # the data's quantiles are near -100 and 400


def test_cross_entropy_learns(keep_last_weights):
    signals = make_gaussian_images(60, 12, 12)
    model = gon.train(
        signals, "run", loss="bce", steps=60, lr=3e-3, width=32, depth=2, batch_size=8
    )
    assert gon.evaluate(model, signals)["mse"] < 0.1 * signals.var(0).mean()


@pytest.mark.parametrize(
    "signals",
    [torch.rand(1, 1, 5, 5), torch.rand(3, 3, 5, 5), torch.zeros(12, 1, 4, 4), torch.rand(9, 1, 1)],
    ids=["one", "three", "blank", "points"],
)
def test_tiny_and_degenerate_datasets_train(signals, tiny_options):
    assert (
        gon.train(signals, "run", layout="NCHW"[: signals.ndim], **tiny_options)
        .sample(2)
        .isfinite()
        .all()
    )


def test_resume_after_any_signal_gives_identical_weights(run_cli):
    run_cli(*make_train_arguments("--out", "uninterrupted", "--steps", 160))
    step = 0
    for index, signal_number in enumerate([signal.SIGKILL, signal.SIGINT, signal.SIGTERM]):
        flags = ["--resume"] if index else ["--steps", 160, "--checkpoint-every", 7]
        process = start_training("--out", "interrupted", *flags)
        wait_for_step("interrupted", step + 10, process)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=TIMEOUT_SECONDS)[1]
        step = get_saved_step("interrupted")
        assert process.returncode != 0 and step < 160
        assert gon.load("interrupted").sample(1).isfinite().all()
    run_cli(*make_train_arguments("--out", "interrupted", "--resume"))
    assert_close(
        gon.load("interrupted").state_dict(), gon.load("uninterrupted").state_dict(), rtol=0, atol=0
    )


def test_training_preserves_rng_state(tiny_options):
    before = torch.get_rng_state()
    gon.train(np.eye(20), "run", **tiny_options)
    assert torch.equal(before, torch.get_rng_state())


def test_gpu_out_of_memory_error_names_options(monkeypatch, tiny_options):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(Trainer, "run", raise_out_of_memory)
    with pytest.raises(gon.GonError, match="GPU memory; lower --batch-size"):
        gon.train(out="run", **tiny_options)


def test_training_minimizes_model_loss(tiny_options, monkeypatch):
    reports, loss = [], gon.GON.loss
    monkeypatch.setattr(gon.GON, "loss", lambda *a, **k: 0 * loss(*a, **k) + 3)
    gon.train(
        make_gaussian_images(20, 6, 6),
        "run",
        callback=lambda report, _: reports.append(report),
        **tiny_options,
    )
    assert [(item.step, item.loss, item.gradient_norm) for item in reports] == [
        (1, 3, 0),
        (12, 3, 0),
    ]


def test_callback_can_sample_without_affecting_training(tiny_options):
    signals, tiny_options, sample_counts = (
        make_gaussian_images(20, 6, 6),
        tiny_options | {"steps": 45},
        [],
    )

    def record_sample_count(report, model):
        sample_counts.append(model.sample(report.step).shape[0])

    with_callback = gon.train(
        signals, "with_callback", callback=record_sample_count, **tiny_options
    )
    assert sample_counts == [1, 20, 40, 45]
    assert_close(
        with_callback.state_dict(),
        gon.train(signals, "run", **tiny_options).state_dict(),
        rtol=0,
        atol=0,
    )
    with pytest.raises(ZeroDivisionError):
        gon.train(
            signals,
            "interrupted",
            callback=lambda report, _: 1 / (report.step - 20),
            **tiny_options,
        )
    assert get_saved_step("interrupted") == 20


def test_init_loads_weights_of_another_run(digits_run, trained_model, digits):
    larger = digits.repeat_interleave(2, 2).repeat_interleave(2, 3)
    model = gon.train(larger, "run", init=digits_run, steps=2, lr=1e-9, device="cpu")
    assert_close(model.reconstruct(digits), trained_model.reconstruct(digits), atol=1e-4, rtol=0)
    assert (model.config.labels, get_saved_step("run")) == ((), 2)
    assert gon.train(larger, "run", init="missing", resume=True, steps=3).config == model.config
    for data, options, message in [
        (digits, {"width": 8}, "--width.* is 128 in the model of --init"),
        (digits.expand(-1, 3, -1, -1), {}, "--init.*1x28x28"),
    ]:
        with pytest.raises(gon.GonError, match=message):
            gon.train(data, "other", init=digits_run, **options)


def test_loss_name_is_stored(tiny_options):
    signals = make_gaussian_images(20, 6, 6)
    model = gon.train(signals, "run", loss="l1", **tiny_options)
    assert gon.load("run").config.loss == "l1"
    assert torch.equal(gon.load("run").encode(signals), model.encode(signals))
    with pytest.raises(gon.GonError, match=r"--loss.*cannot change"):
        gon.train(signals, "run", resume=True, loss="mse")
