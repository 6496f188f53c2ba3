"""A first tour: a SIREN fits one digit, and then one GON learns five."""

from pathlib import Path

import torch
import tyro

import gon
from examples.common import OUTPUT_DIRECTORY, compute_psnr, plot_panels


def main(steps: int = 400, out: Path = OUTPUT_DIRECTORY) -> None:
    digits = gon.data.read("mnist-sample:train").take(slice(5))
    torch.manual_seed(0)

    # A SIREN is a function from a pixel's coordinates to its value. It holds one image.
    siren, coords = gon.Siren(2, 1), gon.coordinate_grid((28, 28))
    gon.optimise(
        siren,
        lambda network: (network(coords) - digits[0].view(-1, 1)).square().mean(),
        steps=steps,
    )
    fitted = siren(coords).view(1, 28, 28)
    print(f"one SIREN, one digit: {compute_psnr(fitted, digits[0]):.1f} dB")

    # A GON concatenates a latent with the coordinates, and finds it by one gradient step from zero.
    model = gon.GON((1, 28, 28), latent_dim=32, width=256, depth=4, join="first", step_scale=1 / 64)
    gon.optimise(model, lambda model: model.loss(digits), steps=steps, lr=2e-4)
    reconstructions = model.reconstruct(digits)
    print(
        "one GON, five digits:",
        *(f"{compute_psnr(*pair):.1f}" for pair in zip(reconstructions, digits)),
        "dB",
    )

    midpoint = model.render(model.encode(digits[:2]).mean(0, keepdim=True))[0]
    panels = {f"GON, digit {index}": digit for index, digit in enumerate(reconstructions, start=1)}
    plot_panels(out / "tour.png", {"SIREN": fitted} | panels | {"between 1 and 2": midpoint})


if __name__ == "__main__":
    tyro.cli(main)
