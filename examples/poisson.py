"""Recover an image from its gradient or its Laplacian, and blend two by their gradients."""

from pathlib import Path

import torch
import tyro

import gon
from examples.common import OUTPUT_DIRECTORY, compute_relative_error, load_photograph, plot_panels
from gon.spectral import gradient_field


def main(size: int = 64, steps: int = 1000, out: Path = OUTPUT_DIRECTORY) -> None:
    image, other = load_photograph("camera", size), load_photograph("coins", size)
    panels = {"image": image}
    for supervise in ("gradient", "laplacian"):
        network = gon.fit(
            image,
            supervise=supervise,
            steps=steps,
            width=96,
            depth=3,
            batch_size=2048,
            device="cpu",
        )
        print(supervise, gon.fit_errors(network, image))
        panels[f"from its {supervise}"] = network.render()

    # At each point, keep the gradient with the larger norm.
    first, second = (gradient_field(source)[0].flatten(1).T for source in (image, other))
    targets = first.where(
        first.norm(dim=1, keepdim=True) > second.norm(dim=1, keepdim=True), second
    )
    coords = gon.coordinate_grid((2 * size, 2 * size))

    def compute_loss(network: gon.Siren) -> torch.Tensor:
        indices = torch.randint(len(coords), (2048,))
        gradients = network.derivatives(coords[indices], order=1).gradient[:, 0]
        return (gradients - targets[indices]).square().mean()

    torch.manual_seed(0)
    blend = gon.Siren(2, 1, width=96, depth=3)
    gon.optimise(blend, compute_loss, steps=steps)
    value, gradients, _ = blend.derivatives(coords, order=1)
    print(f"blend: relative gradient error {compute_relative_error(gradients[:, 0], targets):.3f}")
    plot_panels(
        out / "poisson.png", panels | {"another": other, "blended": value.view(2 * size, -1)}
    )


if __name__ == "__main__":
    tyro.cli(main)
