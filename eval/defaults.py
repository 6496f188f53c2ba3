"""What `gon.train` does with no options on a user's own data, beside PCA."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import gon
from eval.common import save_results


def make_spectra(count: int = 3000, length: int = 500) -> np.ndarray:
    """Three peaks of random position, width and height on a slope, with noise."""
    rng, x = np.random.default_rng(0), np.linspace(0, 1, length)
    parameters = rng.uniform((0.1, 0.01, 200), (0.9, 0.04, 1000), (count, 3, 1, 3))
    position, width, height = parameters.transpose(3, 0, 1, 2)
    peaks = (height * np.exp(-(((x - position) / width) ** 2))).sum(1)
    return peaks + 50 * x + rng.normal(0, 3, peaks.shape)


def train_and_score(data: Any, device: str, **options: Any) -> dict[str, Any]:
    """The chosen settings, and the validation error relative to PCA's."""
    with tempfile.TemporaryDirectory() as directory:
        # The prior has no effect on the error.
        model = gon.train(data, directory, device=device, prior="gaussian", **options)
        scores = gon.jobs.compare(model, directory)
        recipe = gon.storage.runs.Checkpoint.load(Path(directory)).settings.recipe
    return {
        "decoder": model.config.decoder,
        "latent_dim": model.config.latent_dim,
        "grid": "x".join(map(str, model.config.grid)),
        "shift": recipe.shift,
        "error_over_pca": scores["relative_mse"] / scores["baselines"]["pca"]["relative_mse"],
    }


def measure_defaults(
    data: Path,
    name: str | None = None,
    label_column: str | None = None,
    device: str = "auto",
) -> None:
    """Train on a file or a directory, and record the model that was chosen."""
    row = train_and_score(data, device, label_column=label_column)
    name = name or data.stem
    save_results(f"defaults/{name}", [{"dataset": name} | row], device)


def measure_stability(
    data: Path | None = None,
    label_column: str | None = None,
    steps: int = 300,
    seeds: int = 5,
    device: str = "auto",
) -> None:
    """Train from many seeds, on synthetic spectra by default, and count the runs that diverge."""
    name, errors = data.stem if data else "synthetic", []
    for seed in range(seeds):
        options = {"steps": steps, "seed": seed, "label_column": label_column}
        try:
            errors.append(
                train_and_score(data or make_spectra(), device, **options)["error_over_pca"]
            )
        except gon.Diverged as error:
            print(error)
    row = {"set": name, "steps": steps, "runs": seeds, "diverged": seeds - len(errors)}
    row |= {"median_error_over_pca": statistics.median(errors), "worst_error_over_pca": max(errors)}
    save_results(f"stability/{name}", [row], device, seed=list(range(seeds)))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"pca": measure_defaults, "stability": measure_stability})
