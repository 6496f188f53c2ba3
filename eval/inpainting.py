"""Filling gaps, beside the training mean, PCA's conditional mean and SciPy's RBF interpolation."""

from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.interpolate import RBFInterpolator
from torch import Tensor

import gon
from eval.accuracy import load_accuracy_run
from eval.common import PICTURES, RUNS, Row, save_results
from gon.data import read
from gon.outputs.previews import make_image_grid
from gon.storage.runs import load_splits
from gon.utils.pca import compute_pca

FRACTIONS = 0.05, 0.2, 0.5, 0.9
RIDGES = 10.0 ** np.arange(-4, 1.5, 0.5)  # relative to the variance of a point
MASK_COUNT = 4  # per row; the baselines solve one system for all examples that share a mask


class Baselines:
    """They use the training data, which the model no longer has."""

    def __init__(self, model: gon.GON, run: Path) -> None:
        training, validation = (split.take().flatten(1).double() for split in load_splits(run))
        pca = compute_pca(training, training.shape[1])
        self.mean, self.basis = pca.mean, pca.axes * pca.deviations[:, None]
        self.validation, self.clamp = validation, model.scaling.clamp_
        self.points = np.argwhere(np.ones(model.config.size))

    def predict(self, rows: Tensor, observed: Tensor) -> dict[str, Tensor]:
        """The hidden values of flat, single-channel `rows`, for one flat mask."""
        vectors, values, right = torch.linalg.svd(self.basis[:, observed], full_matrices=False)
        variance, outputs = self.basis.square().sum(0).mean(), vectors.T @ self.basis[:, ~observed]

        def condition(rows: Tensor, ridge: float) -> Tensor:
            weights = (rows - self.mean)[:, observed] @ right.T / (values**2 + ridge * variance)
            return self.clamp(self.mean[~observed] + (weights * values) @ outputs)

        def interpolate(rows: Tensor) -> Tensor:
            spline = RBFInterpolator(self.points[observed], rows[:, observed].T)
            return torch.from_numpy(spline(self.points[~observed]).T)

        expected = self.validation[:, ~observed]
        ridge = min(RIDGES, key=lambda r: float(condition(self.validation, r).dist(expected)))
        direct, centered = interpolate(torch.cat([rows, rows - self.mean])).chunk(2)
        return {
            "mean": self.mean[~observed],
            "PCA": condition(rows, ridge),
            "RBF": self.clamp(direct),
            "RBF around the mean": self.clamp(centered + self.mean[~observed]),
        }


def score_masks(model: gon.GON, baselines: Baselines, test: Tensor, masks: Tensor) -> Row:
    """Each method's MSE on the hidden values. Each of `masks` applies to a part of `test`."""
    errors: dict[str, list[Tensor]] = {}
    for batch, mask in zip(test.tensor_split(len(masks)), masks):
        rows, hidden = batch.flatten(1).double(), ~mask.flatten()
        predictions = {"GON": model.inpaint(batch, mask).cpu().flatten(1)[:, hidden]}
        for method, values in (predictions | baselines.predict(rows, ~hidden)).items():
            errors.setdefault(method, []).append((values - rows[:, hidden]).flatten())
    scores = {method: float(torch.cat(parts).square().mean()) for method, parts in errors.items()}
    return {"examples": len(test)} | scores


def make_masks(count: int, size: tuple[int, ...], fraction: float) -> Tensor:
    return torch.rand(count, *size, generator=torch.Generator().manual_seed(0)) < fraction


def score_fractions(name: str, model: gon.GON, run: Path, test: Tensor) -> list[Row]:
    baselines, rows = Baselines(model, run), []
    for fraction in FRACTIONS:
        masks = make_masks(MASK_COUNT, model.config.size, fraction)
        row = {"set": name, "observed": fraction}
        rows.append(row | score_masks(model, baselines, test, masks))
    return rows


def main(
    faces: Path | None = None,
    fields: Path | None = None,
    count: int = 10_000,
    steps: int = 500,
    flow_steps: int = 2000,
    device: str = "auto",
) -> None:
    """MSE on the hidden values of MNIST's test set and, if given, of `faces` and `fields`.

    Args:
        faces: Grayscale images, of which a random quarter is for testing.
        fields: 2-D fields with one channel, in any format that gon reads. Split likewise.
        count: MNIST test digits. The rows by observed fraction use a twentieth of them.
        steps: Training steps for `faces` and for `fields`.
        flow_steps: Training steps for the prior of the MNIST model.
        device: cpu, cuda, cuda:N or auto.
    """
    rows = []
    for name, path in {"faces": faces, "fields": fields}.items():
        if path:
            values = read(path).take()
            values = values[np.random.default_rng(0).permutation(len(values)).tolist()]
            run, test_count = RUNS / f"inpainting-{name}-{steps}", len(values) // 4
            if not run.exists():  # from a file, so that `load_splits` can read the data again
                RUNS.mkdir(parents=True, exist_ok=True)
                np.save(run.with_suffix(".npy"), values[test_count:])
                gon.train(run.with_suffix(".npy"), run, steps=steps, device=device)
            rows += score_fractions(name, gon.load(run, device), run, values[:test_count])
    model, run = load_accuracy_run("mnist-32", device)
    gon.fit_prior(model, load_splits(run)[0], "flow", steps=flow_steps)
    test = read("mnist:test").take(slice(count))
    rows += score_fractions("digits", model, run, test[: max(MASK_COUNT, count // 20)])
    save_results("inpainting-fractions", rows, device)

    patterns = {
        "75% at random": make_masks(min(count, 100), (28, 28), 0.25),
        "the bottom half": (torch.arange(28)[:, None] < 14).expand(1, 28, 28),
    }
    baselines, rows, images = Baselines(model, run), [], [test[:8]]
    for title, masks in patterns.items():
        rows.append({"hidden": title} | score_masks(model, baselines, test, masks))
        images += [test[:8].where(masks[0], torch.nan), model.inpaint(test[:8], masks[0]).cpu()]
    save_results("inpainting", rows, device)
    make_image_grid(torch.cat(images), model.config, 8).save(PICTURES / "inpainting.png")


if __name__ == "__main__":
    tyro.cli(main)
