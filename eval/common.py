"""Shared by the benchmarks: output paths, timing, and storing results."""

import hashlib
import json
import platform
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gon.utils.devices import has_bfloat16, resolve_device

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "eval" / "results"
PICTURES = ROOT / "docs" / "pictures"
RUNS = ROOT / "runs" / "eval"
# A child's peak memory starts at its parent's, so a small process launches it.
PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""

Row = dict[str, Any]


def find_revision() -> str:
    """The commit or, outside a git checkout, a digest of the source."""
    if (ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "rev-parse", "--short", "HEAD"]
        if commit := subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout:
            return commit.strip()
    source = b"".join(path.read_bytes() for path in sorted(ROOT.glob("gon/**/*.py")))
    return f"source-{hashlib.sha256(source).hexdigest()[:7]}"


COMMIT = find_revision()


def describe_hardware(device: str) -> str:
    if resolve_device(device).type == "cuda":
        return torch.cuda.get_device_name(resolve_device(device))
    processor = torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    bfloat16 = "with" if has_bfloat16(torch.device("cpu")) else "without"
    return f"{processor} {bfloat16} bfloat16, threads: {torch.get_num_threads()}"


def get_results_directory(device: str) -> Path:
    """CPUs with and without bfloat16 differ too much to share results."""
    resolved = resolve_device(device)
    precision = "bfloat16" if has_bfloat16(resolved) else "float32"
    return RESULTS / ("cuda" if resolved.type == "cuda" else f"cpu-{precision}")


def save_results(name: str, rows: list[Row], device: str, seed: Any = 0) -> None:
    """Print `rows` as a table, and store them with the metadata needed to reproduce them."""
    metadata = {
        "commit": COMMIT,
        "seed": seed,
        "hardware": describe_hardware(device),
        "torch": torch.__version__,
    }
    path = get_results_directory(device) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"    {json.dumps(row)}" for row in rows)
    path.write_text(f'{json.dumps(metadata, indent=2)[:-2]},\n  "rows": [\n{lines}\n  ]\n}}\n')
    print(format_table(rows), flush=True)


def format_table(rows: list[Row]) -> str:
    """A Markdown table with a column for each key whose values are not lists."""
    columns = list({name: 0 for row in rows for name in row if not isinstance(row[name], list)})

    def format_cell(value: Any) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"

    lines = [columns, ["---"] * len(columns)]
    lines += [[format_cell(row.get(name)) for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def measure_call(
    function: Callable[[], object], budget: float = 2.0, warmup_calls: int = 1
) -> float:
    """The median duration of a call in seconds, over as many calls as fit in `budget` seconds."""

    def measure_mean(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start_time) / call_count

    for _ in range(warmup_calls):
        measure_mean(1)
    durations = [measure_mean(1)]
    call_count = max(1, int(0.05 / durations[0]))  # amortizes the synchronization with a GPU
    while sum(durations) * call_count < budget:
        durations.append(measure_mean(call_count))
    return statistics.median(durations)


def read_scalars(directory: Path, tag: str) -> list[Any]:
    """The events of one scalar in a run's TensorBoard log."""
    import gon.training.tensorboard  # noqa: F401  (which keeps TensorFlow from loading)

    return EventAccumulator(str(directory)).Reload().Scalars(tag)


def measure_process(*arguments: Any) -> tuple[float, float]:
    """Run Python with `arguments`. Returns its duration in seconds and its peak megabytes."""
    start_time = time.perf_counter()
    peak_kilobytes = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, *map(str, arguments)]
    )
    return time.perf_counter() - start_time, int(peak_kilobytes) / 1e3


def run_subcommand(*benchmarks: Callable[..., None]) -> None:
    """Parse the command line, on which `measure_NAME` is the subcommand NAME."""
    tyro.extras.subcommand_cli_from_dict(
        {benchmark.__name__.removeprefix("measure_"): benchmark for benchmark in benchmarks}
    )
