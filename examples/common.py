"""Shared by the examples: test images, error metrics and plots."""

from pathlib import Path

import matplotlib.pyplot as plt
from torch import Tensor

import gon

OUTPUT_DIRECTORY = Path("runs/examples")


def load_photograph(name: str, size: int) -> Tensor:
    """One of scikit-image's photographs, in grayscale, as (1, size, size)."""
    from skimage import data  # here, so that the other examples run without scikit-image

    return gon.data.read_one(getattr(data, name)(), size=(size,)).take()[0].mean(0, keepdim=True)


def compute_psnr(prediction: Tensor, target: Tensor) -> float:
    return float(-10 * (prediction.detach().clamp(0, 1) - target).square().mean().log10())


def compute_relative_error(prediction: Tensor, target: Tensor) -> float:
    return float((prediction.detach() - target).norm() / target.norm())


def plot_panels(path: Path, panels: dict[str, Tensor], colormap: str = "gray") -> None:
    """Plot titled (C, H, W) or (H, W) images in a row."""
    figure, axes = plt.subplots(1, len(panels), figsize=(2.4 * len(panels), 2.7), layout="tight")
    for plot, (title, panel) in zip(axes, panels.items()):
        image = panel.detach().squeeze(0).numpy()
        plot.imshow(image if image.ndim == 2 else image.transpose(1, 2, 0).clip(0, 1), colormap)
        plot.set_title(title, fontsize=10)
        plot.axis("off")
    save_figure(figure, path)


def save_figure(figure: plt.Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
    plt.close(figure)
    print(path)
