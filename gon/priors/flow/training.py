"""Sizing and training a flow, which must stop before it reproduces its training set."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gon.config import Count, ModelConfig, Schedule, SmallCount, Validated
from gon.decoders.defaults import MAX_SHORT_DIM
from gon.optimization.backend import GPU_SPEEDUP, choose_backend
from gon.optimization.step import Task
from gon.optimization.trainer import Report, Trainer
from gon.priors.mixture import MixtureSizes
from gon.utils.devices import fork_seeded_rng

PATCH_COUNT, MAX_BASIS_VALUES = 64, 2**23
BATCH_CELLS, BATCH_LATENTS = 2048, 512
STEP_SECONDS, BASE_SECONDS = 0.01, 30  # nominal; of the fit that the narrowest networks suit
VALIDATION_INTERVAL, VALIDATION_BATCHES = 100, 8
EMA_FRACTION = 0.05  # the moving average's time constant, relative to the steps so far
EARLY_STOP_FACTOR = 1.5  # times the step with the lowest validation loss


@dataclass(frozen=True)
class FlowSizes(Validated):
    width: Count
    depth: SmallCount
    mixture: MixtureSizes | None = None
    patch: Count | None = None  # if set, the network sees a global latent as patches of a signal
    steps: SmallCount = 16  # of the sampler
    start: float = 0.0  # the time at which the flow takes over from a noised mixture sample
    spread: float = 1.0  # that sample's temperature, which restores variety lost to guidance
    churn: float = 0.0  # the fraction of the noise that each step resamples
    guidance: float = 1.0  # the weight of the network's term, beside the Gaussian's velocity
    label_guidance: float = 1.0  # classifier-free guidance (Ho and Salimans, 2022)


def choose_sizes(config: ModelConfig, schedule: Schedule, device: str) -> tuple[FlowSizes, int]:
    """The network, the sampler and the batch size for a fit of the length of `schedule`."""
    seconds = min(schedule.max_seconds or math.inf, STEP_SECONDS * (schedule.steps or math.inf))
    seconds *= GPU_SPEEDUP if device == "cuda" else 1
    growth, cell_count = min(4, max(1, seconds / BASE_SECONDS) ** 0.2), math.prod(config.grid)
    sizes = FlowSizes(32 * int(2 * growth), 6 if growth > 1.5 else 4, steps=6)
    batch_size = int(growth) * max(4, BATCH_CELLS // cell_count)
    if config.global_dim:
        return replace(sizes, steps=12, churn=0.7, guidance=1.3), batch_size
    sizes = replace(sizes, guidance=1.1, label_guidance=2.0 if len(config.labels) > 1 else 1.0)
    if cell_count > 1:
        return sizes, batch_size
    if MAX_SHORT_DIM < config.latent_dim <= MAX_BASIS_VALUES / math.prod(config.shape):
        patch = math.ceil((math.prod(config.size) / PATCH_COUNT) ** (1 / len(config.size)))
        return replace(sizes, patch=patch), 2 * BATCH_CELLS // PATCH_COUNT * int(growth)
    sizes = FlowSizes(32 * round(4 * growth), 4, steps=4, start=0.65, spread=1.08, guidance=1.1)
    return sizes, round(growth**2) * BATCH_LATENTS


def train_with_early_stopping(
    flow: Any,
    make_batch: Callable[[Tensor], tuple[Tensor | None, ...]],
    train_indices: Tensor,
    validation_indices: Tensor,
    batch_size: int,
    schedule: Schedule,
) -> int:
    """Leave `flow` with the averaged weights of the lowest validation loss. Returns the steps.

    `make_batch(indices)` gives the arguments of `flow.loss`.
    """
    device, average = train_indices.device, copy.deepcopy(flow).requires_grad_(False)
    weight_count = sum(weight.numel() for weight in flow.network.blocks.parameters())
    flops = 6 * batch_size * math.prod(flow.network.grid) * weight_count
    backend = choose_backend(schedule, flops, device)
    count = VALIDATION_BATCHES * batch_size
    with fork_seeded_rng(schedule.seed, device):
        chunks = validation_indices.repeat(count)[:count].split(batch_size)
        validation_batches = [make_batch(chunk) for chunk in chunks if len(chunk)]
    best_weights, best_loss, best_step, last_step = average.network.state_dict(), math.inf, 0, 0

    def sample_batch() -> tuple[Tensor | None, ...]:
        rows = torch.randint(len(train_indices), (batch_size,), device=device)
        return make_batch(train_indices[rows])

    def compute_loss(*batch: Tensor) -> Tensor:
        with backend.autocast(device):
            return flow.loss(*batch)

    @torch.no_grad()
    def on_report(report: Report) -> None:
        nonlocal best_weights, best_loss, best_step, last_step
        fraction = min(1, (report.step - last_step) / (EMA_FRACTION * report.step))
        last_step = report.step
        for mean, weight in zip(average.parameters(), flow.parameters()):
            mean.lerp_(weight, fraction)
        if not validation_batches or (report.step % VALIDATION_INTERVAL and trainer.progress < 1):
            return
        with backend.autocast(device):
            loss = float(sum(average.loss(*batch) for batch in validation_batches))
        if loss < best_loss:
            best_weights = copy.deepcopy(average.network.state_dict())
            best_loss, best_step = loss, report.step
        elif report.step > EARLY_STOP_FACTOR * best_step + 2 * VALIDATION_INTERVAL:
            trainer.schedule = replace(schedule, steps=report.step)

    task = Task(flow.network, sample_batch, backend.wrap(compute_loss))
    trainer = Trainer(task, schedule, backend)
    trainer.run(on_report, title="Fitting the prior")
    flow.network.load_state_dict(best_weights)
    return trainer.step
