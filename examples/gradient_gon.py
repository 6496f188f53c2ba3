"""A GON whose latent and training loss both come from image gradients, never from pixels."""

from pathlib import Path

import torch
import tyro
from torch import Tensor

import gon
from examples.common import OUTPUT_DIRECTORY, plot_panels
from gon.baselines import fit_pca

LATENT_DIM = 32


def compute_gradients(images: Tensor) -> Tensor:
    return torch.cat([images.diff(dim=2).flatten(1), images.diff(dim=3).flatten(1)], 1)


def reconstruct(decoder: torch.nn.Module, gradients: Tensor) -> Tensor:
    latents = gon.origin_latent(
        lambda z: compute_gradients(decoder(z)), gradients, LATENT_DIM, scale=100
    )
    return decoder(latents)


def main(steps: int = 1500, out: Path = OUTPUT_DIRECTORY) -> None:
    training, test = gon.data.read("mnist-sample:train"), gon.data.read("mnist-sample:test").take()
    gradients = compute_gradients(training.take())

    def compute_loss(decoder: torch.nn.Module) -> Tensor:
        batch = gradients[torch.randint(len(gradients), (24,))]
        return (compute_gradients(reconstruct(decoder, batch)) - batch).square().mean()

    torch.manual_seed(0)
    decoder = gon.GON((1, 28, 28), LATENT_DIM, width=64, depth=4).decoder
    gon.optimise(decoder, compute_loss, steps=steps)

    with torch.no_grad():
        reconstructions = torch.cat(
            [reconstruct(decoder, compute_gradients(batch)) for batch in test.split(50)]
        )
    # A gradient does not determine the mean.
    reconstructions += (test - reconstructions).mean((2, 3), keepdim=True)
    predictions = {
        "GON, from gradients": reconstructions,
        "PCA, from pixels": fit_pca(training, LATENT_DIM).reconstruct(test),
    }
    for title, prediction in predictions.items():
        print(f"{title}: SSE {(prediction.clamp(0, 1) - test).square().sum() / len(test):.2f}")
    grids = {
        title: torch.cat([torch.cat(list(row), 2) for row in images[:9].split(3)], 1).clamp(0, 1)
        for title, images in ({"unseen digits": test} | predictions).items()
    }
    plot_panels(out / "gradient_gon.png", grids)


if __name__ == "__main__":
    tyro.cli(main)
