"""Solve the Helmholtz equation, lap u + k^2 u = f on a square with u = 0 on its boundary."""

from math import pi
from pathlib import Path

import torch
import tyro
from torch import Tensor

import gon
from examples.common import OUTPUT_DIRECTORY, compute_relative_error, plot_panels

K = 3.0


def compute_solution(points: Tensor) -> Tensor:
    return torch.sin(pi * points[:, :1]) * torch.sin(2 * pi * points[:, 1:])


def compute_loss(network: gon.Siren) -> Tensor:
    interior, directions = 2 * torch.rand(1024, 2) - 1, 2 * torch.rand(256, 2) - 1
    value, _, laplacian = network.derivatives(interior)
    source = (K**2 - 5 * pi**2) * compute_solution(interior)
    boundary = directions / directions.abs().amax(1, keepdim=True)
    residual = (laplacian + K**2 * value - source) / 40
    return residual.square().mean() + network(boundary).square().mean()


def main(steps: int = 2500, out: Path = OUTPUT_DIRECTORY) -> None:
    torch.manual_seed(0)
    network = gon.Siren(2, 1, width=64, depth=3, frequency=6)
    gon.optimise(network, compute_loss, steps=steps, lr=2e-4)
    grid = gon.coordinate_grid((128, 128))
    prediction, target = network(grid).view(128, 128), compute_solution(grid).view(128, 128)
    print(f"relative error: {compute_relative_error(prediction, target):.2e}")
    plot_panels(
        out / "helmholtz.png",
        {"exact": target, "SIREN": prediction, "error": prediction - target},
        "RdBu",
    )


if __name__ == "__main__":
    tyro.cli(main)
