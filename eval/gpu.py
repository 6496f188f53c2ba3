"""Run the GPU tests and benchmarks, the most important first, and write the JSON."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tyro

from eval import (
    ablation,
    accuracy,
    anomalies,
    compression,
    defaults,
    downstream,
    inpainting,
    samples,
    speed,
)
from eval.common import COMMIT, RESULTS, ROOT, RUNS, Row, save_results
from gon import cli
from gon.utils.devices import resolve_device
from gon.utils.errors import GonError

TIMEOUT_SECONDS = 530


def run_tests(selection: str) -> None:
    sys.exit(pytest.main(["-m", "gpu", "-k", selection, "-n", "4", str(ROOT / "tests")]))


def run_commands(name: str, *flags: str) -> None:
    """Train with `flags` alone, then use the run as the README does."""
    directory = RUNS / f"commands-{name}"
    shutil.rmtree(directory, ignore_errors=True)
    for arguments in (
        ["train", "--out", directory, *flags],
        ["sample", directory, "--out", directory / "samples.png"],
        ["interpolate", directory, "--out", directory / "interpolations.png"],
        ["evaluate", directory],
    ):
        cli.main([*map(str, arguments)])


# These publish no timings, so they share the GPU. They also fill the compiler's cache.
CHECKS = {
    "tests": partial(run_tests, "not real_defaults"),
    "tests-defaults": partial(run_tests, "real_defaults"),
    "commands-default": partial(run_commands, "default"),
    "commands-mnist": partial(run_commands, "mnist", "--data", "mnist"),
    "commands-cifar10": partial(run_commands, "cifar10", "--data", "cifar10"),
    "commands-paper": partial(run_commands, "paper", "--preset", "paper"),
    "compile-paper": partial(speed.compile_paper_steps),
}
BENCHMARKS = {
    "speed-paper": partial(speed.main, ("paper",)),
    "accuracy-2s-mnist-32": partial(accuracy.main, ("mnist-32",), ("siren",), 2),
    "accuracy-60s-mnist-32": partial(accuracy.main, ("mnist-32",), ("siren",), 60),
    "accuracy-siren-cifar-256": partial(accuracy.main, ("cifar-256",), ("siren",)),
    **{f"speed-{part}": partial(speed.main, (part,)) for part in speed.PARTS[::-1]},
    **{
        f"accuracy-{method}-{row}": partial(accuracy.main, (row,), (method,))
        for method in accuracy.METHODS
        for row in accuracy.ROWS
    },
    **{f"samples-{row}": partial(samples.measure_priors, row) for row in downstream.DATASETS},
    "morphs": partial(samples.measure_morphs),
    "variational": partial(samples.measure_variational),
    "probes": partial(downstream.measure_probes),
    "upscaling": partial(downstream.measure_upscaling),
    "seams": partial(downstream.measure_seams),
    "stability": partial(defaults.measure_stability),
    "anomalies": partial(anomalies.measure_digits),
    "inpainting": partial(inpainting.main),
    **{
        f"codec-{quality}": partial(compression.train_codec, "cifar10", quality, 60, "auto")
        for quality in compression.QUALITIES
    },
    "compression": partial(compression.measure_cifar10, 60),
    "ablation": partial(ablation.main, device="cuda"),
}
PARTS = CHECKS | BENCHMARKS


def make_command(name: str) -> list[str]:
    """Each part gets a process of its own, so that a crash or a hang costs only that part."""
    return [sys.executable, "-c", f"from eval.gpu import PARTS; PARTS[{name!r}]()"]


def run_part(name: str, timeout: float) -> Row:
    start_time, log_path = time.perf_counter(), RUNS / f"{name}.log"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            make_command(name), cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(timeout) else "done"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with any test workers and compilers
            process.wait()
            outcome = "timed out"
    print(f"{name}: {outcome}; its output is in {log_path}", file=sys.stderr)
    return {"part": name, "outcome": outcome, "seconds": round(time.perf_counter() - start_time)}


def main(
    parts: tuple[str, ...] = (),
    count: int | None = None,
    names: bool = False,
    max_seconds: float = TIMEOUT_SECONDS,
) -> None:
    """Run the parts that have not yet been run on this source. The next call continues.

    Args:
        parts: Run these, whether or not they have been run.
        count: Stop after this many parts.
        names: Only print the parts' names.
        max_seconds: Stop after this many seconds.
    """
    if names or set(parts) - set(PARTS):
        print(*PARTS, sep="\n")
        sys.exit(None if names else "--parts takes the names above")
    try:
        resolve_device("cuda")
    except GonError as error:
        sys.exit(f"This needs a GPU: {str(error).removesuffix('; use --device cpu')}")
    RUNS.mkdir(parents=True, exist_ok=True)
    path, deadline = RESULTS / "cuda" / "gpu.json", time.perf_counter() + max_seconds
    stored = json.loads(path.read_text()) if path.exists() else {"commit": None}
    rows = {row["part"]: row for row in stored["rows"]} if stored["commit"] == COMMIT else {}
    pending = (parts or [name for name in PARTS if name not in rows])[:count]
    checks = [name for name in pending if name in CHECKS]
    groups = filter(None, [checks, *([name] for name in pending if name not in CHECKS)])
    for index, group in enumerate(groups):
        with ThreadPoolExecutor(len(group)) as pool:
            timeout = max(0, deadline - time.perf_counter())
            results = list(pool.map(partial(run_part, timeout=timeout), group))
        is_past_deadline = time.perf_counter() >= deadline
        if is_past_deadline and index:  # it had less than max_seconds, so the next call retries it
            break
        rows |= {row["part"]: row for row in results}
        save_results("gpu", list(rows.values()), "cuda")
        if is_past_deadline:
            break
    print(f"{len(PARTS) - len(rows)} parts are left")
    if unfinished := [name for name, row in rows.items() if row["outcome"] != "done"]:
        sys.exit(f"These parts did not finish: {', '.join(unfinished)}")


if __name__ == "__main__":
    tyro.cli(main)
