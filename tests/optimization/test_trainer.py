import math
import shutil

import pytest
import torch

import gon
from gon.optimization.backend import Backend
from gon.optimization.step import Task
from gon.optimization.trainer import LossMonitor, Trainer
from tests.helpers import get_default_settings


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([1, 0.5, 0.1, 0.2, 0.05, 0.25, 0.3, 0.3], False),
        ([1, 0.1, 0.9, 0.2, 0.1], False),
        ([1, 0.1, 0.9, 0.9, 0.9], True),
        ([1, 0.1, math.nan], True),
        ([1, 1e6], True),
        ([-1, -2, -1.5, -3], False),
    ],
)
def test_monitor_distinguishes_noise_from_divergence(losses, diverged):
    monitor = LossMonitor()
    for loss in losses:
        monitor.observe([loss] * 20)
    assert monitor.has_diverged(is_finished=False) == diverged


def test_monitor_measures_divergence_from_baseline_loss():
    for later_loss, diverged in (0.002, False), (0.05, True):
        monitor = LossMonitor()
        for loss in (0.0003, later_loss, later_loss, later_loss):
            monitor.observe([loss] * 20, baseline_loss=0.02)
        assert monitor.has_diverged(is_finished=False) == diverged


def test_deep_trunk_squared_learning_rates_have_bounded_sum():
    def compute_drift(steps):
        schedule = get_default_settings((1, 28, 28), 60_000, steps=steps).schedule
        trainer = Trainer(Task(torch.nn.Linear(1, 1), tuple, tuple), schedule, Backend())
        rates = [trainer.learning_rate for trainer.step in range(steps)]
        return sum((rate / schedule.lr) ** 2 for rate in rates)

    assert 1000 < compute_drift(2500) < compute_drift(100_000) < 2000


@pytest.mark.parametrize(("lr", "steps"), [(0.3, 800), (1.0, 800), (1e30, 800), (10.0, 515)])
def test_divergence_raises_and_keeps_last_stable_model(
    lr, steps, digits_run, trained_model, digits
):
    shutil.copytree(digits_run, "run")
    initial_sse = gon.evaluate(trained_model, digits, ssim=False)["sse"]
    with pytest.raises(gon.Diverged, match=r"diverged.*--lr"):
        gon.train(out="run", resume=True, lr=lr, steps=steps, checkpoint_every=5, device="cpu")
    assert gon.evaluate(gon.load("run"), digits, ssim=False)["sse"] < 1.1 * initial_sse < 10


def test_diverged_run_resumes_at_lower_learning_rate(digits):
    with pytest.raises(gon.Diverged):
        gon.train(out="run", lr=1.0, steps=300, width=32, batch_size=32)
    model = gon.train(out="run", resume=True, lr=5e-4, steps=200)
    assert gon.evaluate(model, digits, ssim=False)["sse"] < 30
