"""Time steps, calls and commands against a baseline and a lower bound. Use an idle machine."""

import ctypes
import itertools
import math
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, get_args
from unittest import mock

import numpy as np
import torch
import tyro
from torch import Tensor

import gon
from eval.common import Row, measure_call, measure_process, read_scalars, save_results
from eval.reference import make_reference_step
from gon.cli import keep_freed_memory
from gon.config import Recipe, Schedule, Settings
from gon.optimization.backend import Backend
from gon.optimization.step import Task, TrainingStep
from gon.siren.passes import apply_linear
from gon.storage.runs import Checkpoint
from gon.training.batches import make_task
from gon.training.presets import choose_settings, make_problem
from gon.utils.devices import has_bfloat16, resolve_device

Step = Callable[[], object]
Part = Literal["calls", "commands", "laplacian", "default", "runs", "steps", "paper"]
PARTS: tuple[Part, ...] = get_args(Part)
MNIST, CIFAR = (1, 28, 28), (3, 32, 32)
ODD_SHAPE, PHOTO_SHAPE, LARGE_SHAPE = (3, 45, 70), (3, 128, 128), (3, 256, 256)
BATCH_SIZE, LARGE_COUNT, HUGE_LENGTH = 64, 60_000, 4096
DEFAULT_MODELS = (
    ("SIREN, MNIST", MNIST, {"decoder": "siren"}),
    ("SIREN, CIFAR", CIFAR, {"decoder": "siren"}),
    ("trunk, global, 128x128", PHOTO_SHAPE, {"latent_dim": 32}),
    ("trunk, two levels, 128x128", PHOTO_SHAPE, {}),
    ("trunk, native", PHOTO_SHAPE, {"native": True}),
)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's mallopt parameters


def make_row(
    name: str,
    unit: str,
    value: float,
    baseline: float | None = None,
    lower_bound: float | None = None,
) -> Row:
    row = {"name": name, "unit": unit, "value": value}
    if baseline is not None:
        row |= {"baseline": baseline, "ratio": round(baseline / value, 2)}
    if lower_bound is not None:
        row["lower bound"] = lower_bound
    print(row, file=sys.stderr)
    return row


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype | None = None) -> float:
    """Operations per second in a large matrix product."""
    width = 8192 if device.type == "cuda" else 1024
    rows, weight = (torch.randn(n, width, device=device, dtype=dtype) for n in (4096, width))
    return 2 * rows.numel() * width / measure_call(lambda: apply_linear(rows, weight), 1)


def get_settings(shape: tuple[int, ...], device: torch.device, **options: Any) -> Settings:
    """A preset's settings for 50,000 images, without the trials that `gon.train` may run."""
    return choose_settings(make_problem(options, shape, device.type, example_count=50_000))


def make_step(model: gon.GON, data: Any, settings: Settings, backend: Backend) -> Step:
    backend = replace(backend, cuda_graph=model.device.type == "cuda")
    task = make_task(model, gon.data.read(data), settings.recipe, backend)
    step, indices = TrainingStep(task, settings.schedule, backend), itertools.count()
    return lambda: step(next(indices), 1e-5)


def profile_step(build_step: Callable[[], Step], device: torch.device) -> tuple[float, float]:
    """A step's milliseconds, and the peak megabytes of its tensors."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        seconds = measure_call(build_step(), warmup_calls=3)
        return 1e3 * seconds, (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    step = build_step()
    seconds = measure_call(step, 3, warmup_calls=2)
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocations = (event.nbytes() for event in events if event.name() == "[memory]")
    return 1e3 * seconds, max(itertools.accumulate(allocations)) / 1e6


def disable_memory_release() -> None:
    """Stop glibc from returning memory to the system, for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        keep_freed_memory()
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def compare_with_reference(title: str, settings: Settings, device: torch.device) -> Iterator[Row]:
    """Both implementations score every pixel of a batch of 64, and both keep freed memory.

    Otherwise the reference implementation spends most of its time in page faults.
    """
    disable_memory_release()
    torch._dynamo.reset()
    settings = settings.override({"batch_size": BATCH_SIZE, "points": None})
    model, config = gon.GON.from_config(settings.model).to(device), settings.model
    images = torch.rand(BATCH_SIZE, *config.shape, device=device)
    build_reference = partial(make_reference_step, model, images)
    eager_ms, eager_megabytes = profile_step(partial(build_reference, False), device)
    optimized_ms, _ = profile_step(partial(build_reference, True), device)
    # One forward and two backward products in each hidden layer.
    flops = 6 * BATCH_SIZE * math.prod(config.size) * (config.depth - 1) * config.width**2
    for bfloat16 in [True, False] if has_bfloat16(device) else [False]:
        backend = Backend(compile=True, bfloat16=bfloat16)
        name = f"{title}, {'bfloat16' if bfloat16 else 'float32'}"
        ms, megabytes = profile_step(
            partial(make_step, model, images.cpu(), settings, backend), device
        )
        lower_bound = 1e3 * flops / measure_peak_flops(device, backend.dtype)
        yield make_row(name, "ms", ms, eager_ms, lower_bound)
        if bfloat16 == has_bfloat16(device):
            yield make_row(f"{name}, against the optimized reference", "ms", ms, optimized_ms)
            yield make_row(f"{name}, peak memory", "MB", megabytes, eager_megabytes)


def measure_paper(device: torch.device) -> Iterator[Row]:
    yield from compare_with_reference("paper", get_settings(MNIST, device, preset="paper"), device)


def compile_paper_steps() -> None:
    """Fill the compiler's cache for `measure_paper`, and store no results."""
    list(measure_paper(resolve_device("auto")))


def measure_steps(device: torch.device) -> Iterator[Row]:
    settings = get_settings(CIFAR, device, preset="paper", latent_dim=256)
    yield from compare_with_reference("paper at CIFAR's shape", settings, device)


def measure_default(device: torch.device) -> Iterator[Row]:
    """The default step, against the same step with `origin="autograd"` in eager float32."""
    for title, shape, options in DEFAULT_MODELS:
        settings = get_settings(shape, device, **options)
        model = gon.GON.from_config(settings.model).to(device)
        build_step = partial(make_step, model, torch.rand(16, *shape))
        autograd_step = build_step(settings.override({"origin": "autograd"}), Backend())
        baseline = 1e3 * measure_call(autograd_step, warmup_calls=2)
        backend = Backend(bfloat16=has_bfloat16(device))
        flops = model.decoder.estimate_flops(settings.recipe)
        lower_bound = 1e3 * flops / measure_peak_flops(device, backend.dtype)
        for is_compiled in (False, True) if shape in (MNIST, CIFAR) else (False,):
            step = build_step(settings, replace(backend, compile=is_compiled))
            name = f"{title}, batch {settings.recipe.batch_size}" + ", compiled" * is_compiled
            yield make_row(
                name, "ms", 1e3 * measure_call(step, warmup_calls=3), baseline, lower_bound
            )


def measure_laplacian(device: torch.device) -> Iterator[Row]:
    """A step on a SIREN's Laplacian by `Siren.derivatives`, against nested autograd."""
    network, coords = gon.Siren(2, 1, 128, 4).to(device), torch.rand(4096, 2, device=device)
    points = coords.clone().requires_grad_()

    def measure_ms(compute_loss: Callable[[], Tensor], is_capturable: bool) -> float:
        backend = Backend(cuda_graph=is_capturable and device.type == "cuda")
        step = TrainingStep(Task(network, tuple, compute_loss), Schedule(lr=1), backend)
        return 1e3 * measure_call(lambda: step(0, 1e-9), warmup_calls=3)

    def compute_loss() -> Tensor:
        return network.derivatives(coords).laplacian.square().mean()

    baseline = measure_ms(lambda: gon.laplacian(network(points), points).square().mean(), False)
    yield make_row("compiled", "ms", measure_ms(torch.compile(compute_loss), True), baseline)
    yield make_row("eager", "ms", measure_ms(compute_loss, True), baseline)


@torch.no_grad()
def measure_microseconds(count: int, function: Callable[..., object], *arguments: Any) -> float:
    """Per input, of a call on `count` inputs."""
    return 1e6 * measure_call(lambda: function(*arguments), 0.5, warmup_calls=count < 1000) / count


def render_morph(model: gon.GON, latents: Tensor) -> Tensor:
    return model.render(model.interpolate(latents[0], latents[1], len(latents)))


def measure_calls(device: torch.device) -> Iterator[Row]:
    """Each call's time per image. The baseline decodes up to 64 with a SIREN at every pixel."""
    siren, counts = {"decoder": "siren"}, (1, BATCH_SIZE, LARGE_COUNT)
    for title, shape, options, model_counts in (
        ("demo digits", MNIST, siren | {"preset": "quick"}, counts),
        ("MNIST", MNIST, siren, (1, BATCH_SIZE, LARGE_COUNT // 6, LARGE_COUNT)),
        ("CIFAR", CIFAR, siren, counts),
        ("45x70, trunk", ODD_SHAPE, {}, (1, BATCH_SIZE, LARGE_COUNT // 60)),
        ("256x256, trunk", LARGE_SHAPE, {}, (1, BATCH_SIZE)),
    ):
        model = gon.GON.from_config(get_settings(shape, device, **options).model).to(device)
        pointwise = gon.GON.from_config(get_settings(shape, device, anchors=0).model).to(device)
        gon.fit_prior(model, torch.rand(32, *shape), "gaussian")
        forward_flops = model.decoder.estimate_flops(Recipe(batch_size=1)) / 3
        lower_bound = 1e6 * forward_flops / measure_peak_flops(device)
        for count in model_counts:
            images, name = torch.rand(count, *shape, device=device), f"{count:,} of {title}"
            latents = model.encode(images)
            subset = pointwise.encode(images[: min(BATCH_SIZE, 2**19 // math.prod(shape[1:]))])
            baseline = measure_microseconds(len(subset), pointwise.decode, subset)
            yield make_row(
                f"encode, {name}", "µs", measure_microseconds(count, model.encode, images)
            )
            calls = {"decode": (model.decode, latents)}
            if count == BATCH_SIZE or options:
                calls["sample"] = model.sample, count
            if count == BATCH_SIZE:
                calls["morph"] = render_morph, model, latents
            for call_name, call in calls.items():
                microseconds = measure_microseconds(count, *call)
                yield make_row(f"{call_name}, {name}", "µs", microseconds, baseline, lower_bound)


def measure_commands(device: torch.device) -> Iterator[Row]:
    """Whole processes. The lower bound is the time to import torch."""
    import_seconds, import_megabytes = min(measure_process("-c", "import torch") for _ in range(3))
    yield make_row(
        "gon --help", "s", min(measure_process("-m", "gon", "--help")[0] for _ in range(3))
    )

    def measure_command(*arguments: Any) -> tuple[float, float]:
        return measure_process("-m", "gon", *arguments, "--device", device)

    def make_memory_row(name: str, megabytes: float, output_values: int) -> Row:
        overhead = megabytes - import_megabytes - 4e-6 * output_values
        return make_row(f"{name}, memory beyond torch and the output", "MB", overhead)

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, rng = Path(temporary_directory), np.random.default_rng(0)
        for shape, decoder, counts in (
            (MNIST, "siren", (1, BATCH_SIZE, LARGE_COUNT)),
            (ODD_SHAPE, "trunk", (BATCH_SIZE,)),
            (LARGE_SHAPE, "trunk", (1, BATCH_SIZE)),
        ):
            size, images = (
                f"{shape[1]}x{shape[2]}",
                rng.integers(0, 256, (counts[-1], *shape), "u1"),
            )
            run, data = directory / size, directory / "images.npy"
            np.save(data, images)
            flags = "--data", data, "--out", run, "--steps", 2, "--decoder", decoder
            megabytes = measure_command("train", *flags)[1]
            if shape == LARGE_SHAPE:
                yield make_row(f"gon train, {size}, peak memory", "MB", megabytes)
            for count in counts:
                np.save(data, images[:count])
                stem, name = directory / f"{size}-{count}", f"{count:,} of {size}"
                seconds = measure_command("encode", run, data, "--out", f"{stem}.npz")[0]
                yield make_row(f"gon encode, {name}", "s", seconds, lower_bound=import_seconds)
                output = f"{stem}.{'npy' if count > BATCH_SIZE else 'png'}"
                seconds, megabytes = measure_command(
                    "sample", run, "--count", count, "--out", output
                )
                yield make_row(f"gon sample, {name}", "s", seconds, lower_bound=import_seconds)
                if count > BATCH_SIZE:
                    yield make_memory_row(
                        f"gon sample, {name}", megabytes, count * math.prod(shape)
                    )
        flags = "--count", 1, "--size", HUGE_LENGTH, "--out", directory / "huge.npy"
        seconds, megabytes = measure_command("sample", run, *flags)
        name = f"gon sample, 1 of {HUGE_LENGTH}x{HUGE_LENGTH}"
        yield make_row(name, "s", seconds)
        yield make_memory_row(name, megabytes, 3 * HUGE_LENGTH**2)


def measure_runs(device: torch.device) -> Iterator[Row]:
    """`gon train` with no flags; and the startup of a compiled run, with a cold and a warm cache.

    The command keeps freed memory, so the isolated step that it is compared with does too.
    """

    def measure_training(directory: Path, *flags: Any) -> tuple[float, float, list[Any]]:
        """The total seconds, the seconds until the first step, and the loss events."""
        start_time = time.time()
        seconds = measure_process(
            "-m", "gon", "train", "--out", directory, "--device", device, *flags
        )[0]
        events = read_scalars(directory, "train/loss")
        return seconds, events[0].wall_time - start_time, events

    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=root),
    ):
        directory = Path(root, "default")
        seconds, startup_seconds, events = measure_training(directory)
        model, checkpoint = gon.load(directory, device), Checkpoint.load(directory)
        scores, state = gon.jobs.compare(model, directory), checkpoint.trainer
        yield make_row("total time", "s", seconds)
        pca_sse = scores["baselines"]["pca"]["sse"]
        yield make_row("test error, against PCA", "SSE", scores["sse"], pca_sse)
        yield make_row("time to the first step", "s", startup_seconds)
        yield make_row("training steps", "steps", state.step)
        yield make_row("training time", "s", state.seconds)
        finalization_seconds = seconds - startup_seconds - state.seconds
        yield make_row("finalization, including the flow", "s", finalization_seconds)
        keep_freed_memory()
        model.prior = None
        step = make_step(model, "mnist-sample:train", checkpoint.settings, checkpoint.backend)
        step_seconds = (events[-1].wall_time - events[0].wall_time) / (events[-1].step - 1)
        name = "a step with logs and checkpoints, against one without"
        yield make_row(name, "ms", 1e3 * step_seconds, 1e3 * measure_call(step, 10))
        for cache_state in ("cold", "warm"):
            seconds = measure_training(Path(root, cache_state), "--steps", 2, "--compile", "on")[1]
            yield make_row(f"time to the first step, compiled, {cache_state} cache", "s", seconds)


def main(parts: tuple[Part, ...] = PARTS, device: str = "auto") -> None:
    """Run `parts`. Those that change the process's allocator (runs, steps, paper) come last."""
    for part in sorted(parts, key=PARTS.index):
        torch.manual_seed(0)
        save_results(
            f"speed-{part}", list(globals()[f"measure_{part}"](resolve_device(device))), device
        )


if __name__ == "__main__":
    tyro.cli(main)
