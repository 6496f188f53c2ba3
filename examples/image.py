"""Fit an image from its values, and plot the network's gradient and Laplacian."""

from pathlib import Path

import tyro

import gon
from examples.common import OUTPUT_DIRECTORY, load_photograph, plot_panels


def main(size: int = 128, steps: int = 1500, out: Path = OUTPUT_DIRECTORY) -> None:
    image = load_photograph("camera", size)
    network = gon.fit(image, steps=steps, device="cpu")
    print(gon.fit_errors(network, image))
    value, gradient, laplacian = network.render_derivatives()
    panels = {"image": image, "SIREN": value, "gradient": gradient.norm(dim=1)}
    plot_panels(out / "image.png", panels | {"Laplacian": laplacian})


if __name__ == "__main__":
    tyro.cli(main)
