"""Downstream uses of a trained model, each beside a simple baseline."""

import tempfile
from typing import Any

import matplotlib.pyplot as plt
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import interpolate

import gon
from eval.accuracy import load_accuracy_run
from eval.common import PICTURES, run_subcommand, save_results
from gon.data import read
from gon.outputs.previews import make_comparison_grid
from gon.storage.runs import HeldOut
from gon.utils.coordinates import resample

DATASETS = {"mnist-32": "mnist", "fashion-32": "fashion-mnist", "cifar-256": "cifar10"}
MAP_POINTS = 2000


def train_temporary(data: Any, device: str, **options: Any) -> tuple[gon.GON, HeldOut]:
    """Train in a temporary run directory."""
    with tempfile.TemporaryDirectory() as directory:
        return gon.train(data, directory, device=device, **options), HeldOut.load(directory)


def measure_probes(device: str = "auto") -> None:
    """Test accuracy of a linear probe and of 5 nearest neighbors on the latents."""
    rows = []
    for row, name in DATASETS.items():
        model, directory = load_accuracy_run(row, device)
        training, test = read(name, split="train"), read(name)
        for title, encode in ("GON", model.encode), ("PCA", HeldOut.load(directory).pca.encode):
            training_latents, test_latents = (
                torch.cat([encode(batch).cpu() for batch in split.iter_batches()])
                for split in (training, test)
            )
            classifiers = {
                "linear probe": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
                "5-NN": KNeighborsClassifier(5),
            }
            rows.append({"row": row, "latents": title})
            for method, classifier in classifiers.items():
                classifier.fit(training_latents.numpy(), training.labels)
                rows[-1][method] = 100 * classifier.score(test_latents.numpy(), test.labels)
            if (name, title) == ("mnist", "GON"):
                plot_latent_map(model, test_latents[:MAP_POINTS], test.labels[:MAP_POINTS])
    save_results("probes", rows, device)


def plot_latent_map(model: gon.GON, latents: Tensor, labels: Any) -> None:
    figure, plot = plt.subplots(figsize=(5, 4), layout="tight")
    markers = plot.scatter(*gon.jobs.latent_map(model, latents).T, c=labels, s=5, cmap="tab10")
    plot.legend(*markers.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5))
    plot.axis("off")
    figure.savefig(PICTURES / "latents.png", dpi=80)
    plt.close(figure)


def measure_upscaling(seconds: float = 30, count: int = 10_000, device: str = "auto") -> None:
    """PSNR of upscaling the first `count` test images by 2, after downscaling them by 2."""
    rows = []
    for row in ("mnist-32", "cifar-256"):
        model, targets = load_accuracy_run(row, device)[0], read(DATASETS[row]).take(slice(count))
        size = targets.shape[2:]
        inputs = resample(targets, [length // 2 for length in size])
        options = {"size": inputs.shape[2:], "latent_dim": model.config.latent_dim}
        small_model = train_temporary(DATASETS[row], device, max_seconds=seconds, **options)[0]
        predictions = {
            "bicubic": interpolate(inputs, size, mode="bicubic").clamp(0, 1),
            "trained at full size": model.reconstruct(inputs, size).cpu(),
            "trained at full size, refine=10": model.reconstruct(inputs, size, refine=10).cpu(),
            "trained at half size, refine=10": small_model.reconstruct(inputs, size, 10).cpu(),
        }
        rows.append({"row": row})
        for title, prediction in predictions.items():
            mse = (prediction - targets).square().flatten(1).mean(1)
            rows[-1][title] = float(-10 * mse.log10().mean())
        if row == "mnist-32":
            refined = predictions["trained at full size, refine=10"]
            versions = [images[:6] for images in (inputs, predictions["bicubic"], refined, targets)]
            make_comparison_grid(versions, model.config).save(PICTURES / "upscaling.png")
    save_results("upscaling", rows, device)


def measure_seams(seconds: float = 30, count: int = 10_000, device: str = "auto") -> None:
    """MSE within one training pixel of a border between cells, over that of their interiors."""
    rows, test = [], read("cifar10").take(slice(count))
    for grid in (4, 8):
        model, held_out = train_temporary("cifar10", device, grid=grid, max_seconds=seconds)
        for zoom in (1, 4):
            size, errors = (32 * zoom, 32 * zoom), {"GON": 0, "PCA": 0}
            for batch in test.split(250):
                targets = interpolate(batch, size, mode="bicubic").clamp(0, 1)
                # PCA has no cells, so it shows how much harder those pixels are in themselves.
                linear = resample(held_out.pca.reconstruct(batch), size, cubic=True).clamp(0, 1)
                errors["GON"] += (
                    (model.reconstruct(batch, size).cpu() - targets).square().sum((0, 1))
                )
                errors["PCA"] += (linear - targets).square().sum((0, 1))
            # The image's edge is harder for any method, and is excluded.
            indices = torch.arange(zoom, 31 * zoom)
            is_near = (indices // zoom + 1) % model.layout.cell_size[0] < 2
            is_border = is_near[:, None] | is_near
            rows.append({"grid": grid, "zoom": zoom})
            for title, error in errors.items():
                error = error[indices][:, indices]
                rows[-1][title] = float(error[is_border].mean() / error[~is_border].mean())
    versions = [test[:6], model.reconstruct(test[:6], size).cpu()]
    make_comparison_grid(versions, model.config).save(PICTURES / "seams.png")
    save_results("seams", rows, device)


if __name__ == "__main__":
    run_subcommand(measure_probes, measure_upscaling, measure_seams)
