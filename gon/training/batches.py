"""A GON's training step: sampling a batch, augmenting it, and its loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gon.config import Recipe, Settings
from gon.data import SignalDataset
from gon.data.gaps import fill_smoothly
from gon.data.statistics import TARGET_STD
from gon.decoders import GridDecoder
from gon.model import BaseGON
from gon.optimization.backend import Backend
from gon.optimization.step import Task
from gon.utils.devices import fork_seeded_rng

MAX_START_EPOCHS, MIN_START_EXAMPLES, BOTTLENECK_START_CELLS = 4, 1024, 2**15
START_RATE = 2e6  # values that initialization may read, per second of the run


class Batch(NamedTuple):
    """The positional arguments of `GON.loss`. Every tensor has one row per example."""

    images: Tensor
    mask: Tensor | None
    shown: Tensor | None
    noise: Tensor | None
    points: Tensor | None


def make_task(model: BaseGON, signals: SignalDataset, recipe: Recipe, backend: Backend) -> Task:
    """What the trainer needs to minimize `model.loss` on random batches of `signals`."""
    sampler = BatchSampler(signals, recipe.batch_size, model.device)
    loss = partial(
        model.loss, every=recipe.every, origin=recipe.origin, backend=backend, is_crop=True
    )
    is_first_order = recipe.origin == "shared" and isinstance(model.decoder, GridDecoder)
    if model.device.type == "cuda" and is_first_order and model.config.inner_steps == 1:
        loss = backend.wrap(loss)  # as one graph, the small operations between its parts fuse
    baseline = float(model.criterion.pointwise(torch.zeros(()), torch.tensor(TARGET_STD / 2)))
    return Task(model, lambda: augment(model, sampler(), recipe), loss, sampler.prefetch, baseline)


class BatchSampler:
    """Random examples: from GPU memory if the dataset fits there, and otherwise streamed."""

    def __init__(self, signals: SignalDataset, batch_size: int, device: torch.device) -> None:
        self.signals, self.resident = signals, None
        with fork_seeded_rng(0):  # a Dataset's transforms may be random
            self.buffer = self._load(slice(1)).to(device).repeat_interleave(batch_size, 0)
        if device.type == "cuda" and not signals.redraw:
            memory = torch.cuda.get_device_properties(device).total_memory
            if len(signals) * self.buffer[0].nbytes < memory / 4:
                self.resident = self.buffer.new_empty(len(signals), *signals.shape)
                for rows in signals.iter_slices():
                    self.resident[rows] = signals.take_raw(rows)

    def _load(self, rows: Any) -> Tensor:
        signals = self.signals
        return signals.redraw(signals.rows[rows]) if signals.redraw else signals.take_raw(rows)

    def prefetch(self) -> None:
        if self.resident is None:
            rows = torch.randint(len(self.signals), (len(self.buffer),))
            self.buffer.copy_(self._load(rows.numpy()))

    def __call__(self) -> Tensor:
        if self.resident is None:
            return self.buffer
        rows = torch.randint(len(self.resident), (len(self.buffer),), device=self.buffer.device)
        return self.resident[rows]


def augment(model: BaseGON, images: Tensor, recipe: Recipe) -> Batch:
    """Sample all that is random in a step, on the device and for all ranks' examples."""
    count, device, layout = len(images), images.device, model.layout.for_window(recipe.window)
    shifted, unshifted = images.tensor_split([math.ceil(recipe.shift_fraction * count)])
    images = crop_randomly(shifted, layout.size, recipe.shift, recipe.flip)
    if len(unshifted):
        images = torch.cat([images, crop_randomly(unshifted, layout.size, 0, recipe.flip)])
    if not model.config.bounded:  # the range excludes outliers
        images = images.clamp(model.scaling.low, model.scaling.high)
    shown = sample_masks(images) if recipe.masks else None
    is_stochastic = model.bottleneck.is_stochastic
    noise = torch.randn(count, layout.dim, device=device) if is_stochastic else None
    points, point_count = None, math.prod(layout.cell_size)
    if recipe.points and recipe.points < point_count:
        # Consecutive slices of one permutation, so that the batch covers all points evenly.
        order = torch.rand(point_count, device=device).argsort()
        points = order[torch.arange(count * recipe.points, device=device) % point_count]
        points = points.view(count, -1)
    mask = ~images.isnan() if model.config.conventions.gaps else None
    return Batch(images, mask, shown, noise, points)


def crop_randomly(signals: Tensor, size: tuple[int, ...], shift: int, flip: bool) -> Tensor:
    """Crop each signal to `size`, up to `shift` beyond its edges; with `flip`, mirror half."""
    count, device = len(signals), signals.device
    for axis, crop_length in enumerate(size, start=2):
        length, may_flip = signals.shape[axis], flip and axis == signals.ndim - 1
        if crop_length == length and not shift and not may_flip:
            continue
        start = torch.randint(-shift, length - crop_length + shift + 1, (count, 1), device=device)
        index = (start + torch.arange(crop_length, device=device)).clamp(0, length - 1)
        if may_flip:
            index = index.where(torch.rand(count, 1, device=device) < 0.5, index.flip(1))
        signals = signals.take_along_dim(_align(index, axis, signals.ndim), axis)
    return signals


def sample_masks(signals: Tensor) -> Tensor:
    """True where observed. A third each hide nothing, scattered points, and a box."""
    count, device = len(signals), signals.device
    kind, rate = torch.rand(2, count, *[1] * (signals.ndim - 1), device=device)
    scattered = torch.rand(count, 1, *signals.shape[2:], device=device) < 0.9 * rate.sqrt()
    box = torch.ones_like(scattered)
    for axis, length in enumerate(signals.shape[2:], start=2):
        # A box may extend beyond the edge, so that whole halves are hidden too.
        center, radius = torch.rand(2, count, 1, device=device)
        position = (torch.arange(length, device=device) + 0.5) / length
        box = box & _align((position - center).abs() < 0.1 + 0.5 * radius, axis, signals.ndim)
    return ~((scattered & (kind < 1 / 3)) | (box & (kind > 2 / 3))).expand_as(signals)


def _align(rows: Tensor, axis: int, ndim: int) -> Tensor:
    return rows.view(len(rows), *(-1 if other == axis else 1 for other in range(1, ndim)))


def initialize_from_data(model: BaseGON, signals: SignalDataset, settings: Settings) -> None:
    """Give the decoder's and the bottleneck's `start` targets, augmented as in training."""
    recipe, schedule = replace(settings.recipe, masks=False), settings.schedule
    layout = model.layout.for_window(recipe.window)
    by_steps = (schedule.steps or math.inf) * recipe.batch_size
    by_time = (schedule.max_seconds or math.inf) * START_RATE / math.prod(signals.shape)
    max_count = max(MIN_START_EXAMPLES, 2 * layout.dim, min(by_steps, by_time))

    def load_batches(count: int) -> Iterator[Tensor]:
        count = int(min(count, max_count))
        epochs = min(MAX_START_EPOCHS, count // len(signals)) if recipe.flip or recipe.shift else 1
        for _ in range(max(1, epochs)):
            for batch in signals.subsample(count).iter_batches("Initializing"):
                targets = model.standardise(augment(model, batch.to(model.device), recipe).images)
                yield fill_smoothly(targets, ~targets.isnan()) if targets.sum().isnan() else targets

    @torch.no_grad()
    def load_steps() -> Tensor:
        batches = load_batches(max(2, BOTTLENECK_START_CELLS // layout.cell_count))
        return torch.cat([model.encoder(model.decoder, targets) for targets in batches])

    with fork_seeded_rng(schedule.seed, model.device):
        model.decoder.start(load_batches, model.criterion, recipe.flip)
        model.bottleneck.start(load_steps, layout)
