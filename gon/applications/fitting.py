"""Fitting one SIREN to one signal, or any network to any loss."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from gon import config as configs
from gon import spectral
from gon.config import FIT_OPTIONS, Conventions, FitOptions, Schedule, SignalConfig, parse_options
from gon.data import read_one, resolve_size
from gon.data.scaling import Scaling
from gon.data.statistics import compute_statistics
from gon.evaluation.metrics import compute_psnr
from gon.optimization.backend import choose_backend
from gon.optimization.step import Task
from gon.optimization.trainer import Trainer
from gon.outputs import guard, previews, writing
from gon.siren.network import Derivatives, Siren
from gon.storage import models, runs
from gon.training.tensorboard import ScalarLogger
from gon.utils.coordinates import coordinate_grid
from gon.utils.devices import fork_seeded_rng, get_activation_budget, resolve_device
from gon.utils.errors import Diverged, check_size, translate_memory_errors
from gon.utils.files import translate_read_errors
from gon.utils.messages import log_message

SCHEDULE, BATCH_POINTS = Schedule(lr=5e-4, steps=2000), {"cpu": 4096, "cuda": 65536}
SCHEDULE_OPTIONS = configs.collect_options(Schedule)
MAX_SCORED_POINTS, MAX_PANEL_LENGTH, MAX_PLOT_LENGTH, PANEL_SLICES = 2**18, 512, 4096, 4


class SignalSiren(Siren):
    """What `gon.fit` returns: a SIREN from coordinates to the signal, in the signal's units."""

    def __init__(self, config: SignalConfig) -> None:
        channels, *size = config.shape
        super().__init__(len(size), channels, config.width, config.depth, config.frequency)
        self.config, ones = config, torch.ones(channels, device="cpu")
        self.centre = nn.Buffer(ones * ones.new_tensor(config.centre), persistent=False)
        self.spread = nn.Buffer(ones * ones.new_tensor(config.spread), persistent=False)

    def forward(self, coords: Tensor, shifts: Sequence[Tensor] = ()) -> Tensor:
        return super().forward(coords, shifts) * self.spread + self.centre

    def derivatives(self, coords: Tensor, order: int = 2, metric: Any = None) -> Derivatives:
        value, gradient, laplacian = super().derivatives(coords, order, metric)
        gradient = gradient * self.spread[:, None] if order else gradient
        laplacian = laplacian * self.spread if order == 2 else laplacian
        return Derivatives(value * self.spread + self.centre, gradient, laplacian)

    def render(self, size: Sequence[int] | None = None) -> Tensor:
        """(C, *size), clamped if the signal is pixels."""
        return Scaling(self.config).clamp_(self.render_derivatives(size, order=0).value)

    @torch.no_grad()
    def render_derivatives(
        self, size: Sequence[int] | None = None, order: int = 2, indices: Sequence[Tensor] = ()
    ) -> Derivatives:
        """The value (C, *size), gradient (C, axes, *size) and Laplacian (C, *size), unclamped.

        `indices` selects positions along each axis.
        """
        check_size(size := resolve_size(size, self.config.shape[1:]))
        axes = [coordinate_grid([length])[:, 0].to(self.spread) for length in size]
        axes = [axis[index] for axis, index in zip(axes, indices)] or axes
        size, channels = tuple(map(len, axes)), self.config.shape[0]
        shapes = [(channels,), (channels, len(axes)), (channels,)][: 1 + order]
        results = [self.spread.new_empty(*shape, math.prod(size)) for shape in shapes]
        step = math.ceil(get_activation_budget(axes[0].device) / self.config.width / (1 + order))
        for start in range(0, math.prod(size), step):
            points = torch.arange(start, min(start + step, math.prod(size)), device=axes[0].device)
            coords = torch.stack([*map(torch.take, axes, torch.unravel_index(points, size))], 1)
            for result, chunk in zip(results, self.derivatives(coords, order)):
                result[..., start : start + step] = chunk.movedim(0, -1)
        omitted = [self.spread.new_empty(0)] * (2 - order)
        return Derivatives(*(result.unflatten(-1, size) for result in results), *omitted)


@configs.document_options(SCHEDULE_OPTIONS)
def optimise(
    network: nn.Module, loss: Callable[[Any], Tensor], out: str | Path | None = None, **options: Any
) -> None:
    """Minimize the scalar `loss(network)` in place, with the loop that trains GONs.

    Torch's generator is seeded for each step, and TensorBoard's logs go to `out`. Only compile="on"
    compiles the loss and records it in a CUDA graph, since nested autograd and Python state allow
    neither. It works in float32 unless precision="bfloat16".

    Example:
        >>> network, x = gon.Siren(1, 1, width=16, depth=2), torch.zeros(1, 1)
        >>> gon.optimise(network, lambda net: (net(x) - 0.1).square().mean(), steps=100)
        >>> round(network(x).item(), 2)
        0.1
    """
    schedule = SCHEDULE.override(parse_options(options, SCHEDULE_OPTIONS))
    if schedule.compile != "on":
        schedule = replace(schedule, compile="off", cuda_graph="off")
    _run_task(Task(network, lambda: (), lambda: loss(network)), schedule, out)


@configs.document_options(FIT_OPTIONS)
def fit(signal: Any, out: str | Path | None = None, **options: Any) -> SignalSiren:
    """Fit one SIREN to one image, video or array, from its values, gradient or Laplacian.

    Returns a network from (..., axes) coordinates in [-1, 1] to (..., C) values in the signal's
    units, whose `render(size)` is (C, *size). The directory `out` gets it, a preview and logs.

    Example:
        >>> gon.fit(images[0], steps=2).render((56, 56)).shape
        torch.Size([1, 56, 56])
    """
    options = parse_options(options, FIT_OPTIONS)
    settings, schedule = configs.apply_overrides(FitOptions(), options), SCHEDULE.override(options)
    signals = read_one(signal, settings.layout, settings.size)
    target = signals.take()[0].to(resolve_device(settings.device))
    stats, conventions = compute_statistics(signals, "channel"), Conventions(bits=signals.bits)
    scales = stats.centre, stats.spread, stats.low, stats.high, stats.bounded
    width, depth = settings.width, settings.depth
    frequency = settings.frequency or max(30.0, max(target.shape[1:]) / 10)
    config = SignalConfig(signals.shape, width, depth, frequency, *scales, conventions)
    with fork_seeded_rng(schedule.seed):
        network = SignalSiren(config).to(target.device)
    order = ("values", "gradient", "laplacian").index(settings.supervise)
    point_count = settings.batch_size or BATCH_POINTS[target.device.type]
    flops = 6 * (1, target.ndim, target.ndim + 1)[order] * point_count * depth * width**2

    directory, interruption = Path(out).expanduser() if out else None, None
    lock = runs.lock_run_directory(directory, False) if directory else contextlib.nullcontext()
    with translate_memory_errors("--batch-size, --size or --width"), lock:
        if directory:
            guard.check_output_path(directory / "fit.png", [".png"], directory)
        try:
            task = _make_task(network, target, order, point_count)
            _run_task(task, schedule, directory, flops, point_count)
        except (Diverged, KeyboardInterrupt) as error:
            interruption = error  # the weights so far are still worth saving
        if order == 1:  # a gradient does not determine the mean
            indices = _sample_lattice(target)
            residual = _select(target, indices) - network.render_derivatives(None, 0, indices).value
            network.head.bias.data += residual.flatten(1).mean(1) / network.spread
        if directory:
            header = {"kind": "siren", "config": configs.serialize(config)}
            models.write_model(models.get_model_path(directory), header, network.state_dict())
            writing.save_preview(directory / "fit.png", render_derivative_panels(network))
            log_message(f"Saved {directory}")
    if interruption:
        raise interruption
    return network


def load_siren(path: str | Path, device: str | torch.device = "cpu") -> SignalSiren:
    """Open the network that `gon.fit` saved, from its directory or its model file.

    Example:
        >>> _ = gon.fit(images[0], "runs/seven", steps=2)
        >>> gon.load_siren("runs/seven").render((56, 56)).shape
        torch.Size([1, 56, 56])
    """
    device, path = resolve_device(device), models.get_model_path(path)
    with translate_read_errors(path, "a gon model file"):
        header, tensors = models.read_model(path, "siren")
        with models.build_without_weights():
            network = SignalSiren(configs.deserialize(header["config"], SignalConfig))
        models.assign_weights(network, tensors)
    return network.to(device)


def fit_errors(network: SignalSiren, signal: Tensor) -> dict[str, float]:
    """The `psnr`, `gradient_error` and `laplacian_error` of a fit to the (C, *size) `signal`.

    The last two are relative L2 errors. Above 262,144 points, a random lattice is scored.

    Example:
        >>> sorted(gon.fit_errors(gon.fit(images[0], steps=2), images[0]))
        ['gradient_error', 'laplacian_error', 'psnr']
    """
    indices = _sample_lattice(signal := signal.to(network.spread))
    value, gradient, laplacian = network.render_derivatives(signal.shape[1:], 2, indices)
    scaling = Scaling(network.config).to(signal.device)
    residual = (scaling.clamp_(value) - _select(signal, indices)) / (scaling.high - scaling.low)

    def differentiate(axis: int, order: int) -> Tensor:
        lines = _select(signal, indices, skipped_axis=axis)
        return spectral.differentiate(lines, axis, order, 1).index_select(axis, indices[axis - 1])

    def compute_relative_error(*fields: Tensor) -> float:
        actual, expected = (field.flatten(1) / network.spread[:, None] for field in fields)
        return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))

    axes = range(1, signal.ndim)
    first, second = (torch.stack([differentiate(a, order) for a in axes], 1) for order in (1, 2))
    return {
        "psnr": float(compute_psnr(residual.square().mean())),
        "gradient_error": compute_relative_error(gradient, first),
        "laplacian_error": compute_relative_error(laplacian, second.sum(1)),
    }


def render_derivative_panels(network: SignalSiren, size: Any = None) -> Image.Image:
    """A fitted signal, the norm of its gradient, and its Laplacian with zero as mid-gray."""
    config, (_, *input_size) = network.config, network.config.shape
    max_length = MAX_PLOT_LENGTH if len(input_size) == 1 else MAX_PANEL_LENGTH
    size = resolve_size(size or min(max(input_size), max_length), input_size)
    size = (min(PANEL_SLICES, size[0]), *size[1:]) if len(size) == 3 else size
    value, gradient, laplacian = network.render_derivatives(size)
    if len(size) == 1:
        fields, names = [value, gradient[:, 0], laplacian], ("value", "gradient", "Laplacian")
        return previews.make_image_grid(torch.stack(fields), config, 1, names=names)
    panels = [previews.to_tiles(value[None], config)]
    for field, sign in (gradient.norm(dim=1), 0), (laplacian, -1):
        high = 3 * float(field.square().mean().sqrt()) or 1.0
        panels.append(previews.to_tiles(field[None], replace(config, low=sign * high, high=high)))
    return previews.arrange_tiles(torch.cat(panels), 3 if len(size) == 2 else 1)


def _make_task(network: SignalSiren, signal: Tensor, order: int, point_count: int) -> Task:
    """Supervise the derivative of this `order`, at `point_count` random points per step."""
    axis_count, device = signal.ndim - 1, signal.device

    def to_points(field: Tensor) -> tuple[Tensor, Tensor]:
        coords = coordinate_grid(field.shape[-axis_count:], device=device)
        return coords, field.flatten(-axis_count).movedim(-1, 0).contiguous()

    compute_field = (torch.as_tensor, spectral.gradient_field, spectral.laplacian_field)[order]
    pools, scale = [to_points(compute_field(signal))], network.spread.data
    if order:  # normalize the target, so that one learning rate suits every order
        scale = scale[:, None] if order == 1 else scale
        scale = scale * (pools[0][1] / scale).square().mean().sqrt().clamp_min(1e-30)
    if order == 2:  # only the boundary values determine the harmonic component
        coords, values = to_points(signal)
        is_boundary = ((coords == coords.amin(0)) | (coords == coords.amax(0))).any(1)
        pools.append((coords[is_boundary], values[is_boundary]))

    def sample_batch() -> tuple[Tensor, ...]:
        batch: tuple[Tensor, ...] = ()
        for (coords, targets), count in zip(pools, (point_count, 1 + point_count // 8)):
            is_small = len(coords) <= count
            rows = slice(None) if is_small else torch.randint(len(coords), (count,), device=device)
            batch += coords[rows], targets[rows]
        return batch

    def compute_loss(coords: Tensor, targets: Tensor, *boundary: Tensor) -> Tensor:
        prediction = network.derivatives(coords, order)[order] if order else network(coords)
        loss = ((prediction - targets) / scale).square().mean()
        if boundary:
            loss = loss + ((network(boundary[0]) - boundary[1]) / network.spread).square().mean()
        return loss

    return Task(network, sample_batch, compute_loss)


def _run_task(task: Task, schedule: Schedule, out: Any, flops: float = 0, points: int = 0) -> None:
    device = next(task.module.parameters()).device
    # One signal is fitted far more finely than bfloat16 resolves, so it is never the default.
    backend = choose_backend(schedule, flops, device)
    backend = replace(backend, bfloat16=schedule.precision == "bfloat16")

    def compute_loss(*batch: Tensor) -> Tensor:
        with backend.autocast(device):
            return task.loss(*batch)

    trainer = Trainer(replace(task, loss=backend.wrap(compute_loss)), schedule, backend)
    if not out:
        return trainer.run(title="Fitting")
    with contextlib.closing(ScalarLogger(Path(out).expanduser())) as logger:
        unit = "points" if points else "steps"
        trainer.run(lambda report: logger.log_report(report, points or None, unit), title="Fitting")


def _sample_lattice(signal: Tensor) -> list[Tensor]:
    """Seeded indices along each axis, which select about `MAX_SCORED_POINTS` points, or all."""
    size, device = signal.shape[1:], signal.device
    fraction = (MAX_SCORED_POINTS / math.prod(size)) ** (1 / len(size))
    with fork_seeded_rng(0):
        return [
            torch.randperm(length)[: math.ceil(fraction * length)].to(device) for length in size
        ]


def _select(signal: Tensor, indices: list[Tensor], skipped_axis: int = 0) -> Tensor:
    for axis, index in enumerate(indices, start=1):
        signal = signal if axis == skipped_axis else signal.index_select(axis, index)
    return signal
