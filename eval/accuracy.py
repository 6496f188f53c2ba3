"""Reconstruction error of the SIREN GON, the trunk, an autoencoder and PCA on named datasets."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal

import matplotlib.pyplot as plt
import tyro

import gon
from eval.autoencoder import train_autoencoder
from eval.common import PICTURES, RUNS, Row, get_results_directory, read_scalars, save_results
from gon.baselines import score_baselines
from gon.data import Frame, read
from gon.storage.runs import HeldOut
from gon.utils.devices import resolve_device

ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "mnist-32": ("mnist", {"latent_dim": 32}),
    "fashion-32": ("fashion-mnist", {"latent_dim": 32}),
    "cifar-256": ("cifar10", {"latent_dim": 256}),
    "cifar-512": ("cifar10", {"latent_dim": 512}),
    "cifar-1024": ("cifar10", {"latent_dim": 1024}),
    "mnist32x32-256": ("mnist", {"latent_dim": 256, "size": (32,)}),
}
Method = Literal["siren", "pointwise", "two-steps", "trunk", "autoencoder", "paper"]
METHODS: dict[Method, dict[str, Any]] = {
    "siren": {},
    "pointwise": {"anchors": 0},
    "two-steps": {"inner_steps": 2},
    "trunk": {"decoder": "trunk"},
    "autoencoder": {},
    "paper": {"preset": "paper"},
}
SECONDS = {"cpu": 90, "cuda": 180}


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    methods: tuple[Method, ...] = ("siren", "trunk", "autoencoder"),
    seconds: float | None = None,
    seed: int = 0,
    device: str = "auto",
) -> None:
    """Train each method for `seconds`: by default 180 on a GPU, and 90 on a CPU.

    With no methods, only the plot is made, from the stored results.
    """
    default_seconds = SECONDS[resolve_device(device).type]
    seconds = seconds or default_seconds
    for row in rows:
        for method in methods:
            result = {"row": row, "method": method, "seconds": seconds}
            result |= train_and_score(row, method, seconds, seed, device)
            save_results(f"accuracy/{row}-{method}-{seconds:g}s", [result], device, seed)
    if seconds == default_seconds:
        plot_validation_errors(seconds, device)


def train_and_score(row: str, method: Method, seconds: float, seed: int, device: str) -> Row:
    name, options = ROWS[row]
    options = options | METHODS[method] | {"max_seconds": seconds, "seed": seed, "device": device}
    directory = RUNS / f"{row}-{method}-{seconds:g}s"
    shutil.rmtree(directory, ignore_errors=True)
    train = train_autoencoder if method == "autoencoder" else gon.train
    model = train(name, directory, prior="mixture" if method == "siren" else "gaussian", **options)
    test = read(name, frame=Frame(size=options.get("size")))
    result: Row = gon.evaluate(model, test, ssim=False)
    comparisons = {}
    if method == "siren":
        comparisons = score_baselines(HeldOut.load(directory).pca, test, model.config, ssim=False)
        if seconds == SECONDS[model.device.type]:
            comparisons["refined"] = gon.evaluate(model, test, refine=10, ssim=False)
    for title, scores in comparisons.items():
        result |= {f"{title}_{metric}": scores[metric] for metric in ("sse", "psnr")}
    start_time = read_scalars(directory, "train/loss")[0].wall_time
    events = read_scalars(directory, "validation/sse")
    history = [
        [round(min(seconds, event.wall_time - start_time), 1), round(event.value, 4)]
        for event in events
    ]
    return result | {"steps": events[-1].step, "validation_sse": history}


def load_accuracy_run(row: str, device: str, method: Method = "siren") -> tuple[gon.GON, Path]:
    """A row's model and run directory, for the other benchmarks. A missing run is trained."""
    seconds = SECONDS[resolve_device(device).type]
    directory = RUNS / f"{row}-{method}-{seconds:g}s"
    if not directory.exists():
        train_and_score(row, method, seconds, 0, device)
    return gon.load(directory, device), directory


def plot_validation_errors(seconds: float, device: str) -> None:
    figure, axes = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    for row, plot in zip(ROWS, axes.flat):
        for index, method in enumerate(METHODS):
            path = get_results_directory(device) / "accuracy" / f"{row}-{method}-{seconds:g}s.json"
            if path.exists():
                history = json.loads(path.read_text())["rows"][0]["validation_sse"]
                plot.semilogy(*zip(*history), f"C{index}.-", label=method)
        plot.set(title=row, xlabel="seconds of training", ylabel="validation SSE")
    axes[0, 0].legend()
    figure.savefig(PICTURES / f"accuracy-{resolve_device(device).type}.png", dpi=80)
    plt.close(figure)


if __name__ == "__main__":
    tyro.cli(main)
