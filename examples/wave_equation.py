"""Solve u_tt = c^2 u_xx for a pulse released from rest, which splits and then reflects."""

from pathlib import Path

import torch
import tyro
from torch import Tensor

import gon
from examples.common import OUTPUT_DIRECTORY, compute_relative_error, plot_panels

SPEED, PULSE_WIDTH = 0.8, 0.2


def compute_solution(points: Tensor) -> Tensor:
    """D'Alembert's solution at (time, x), from time -1. Reflected pulses zero the boundaries."""
    distance, x = SPEED * (points[:, :1] + 1), points[:, 1:]
    pulses = [(1, 0), (-1, 2), (-1, -2)]
    return sum(
        sign / 2 * torch.exp(-(((x + direction * distance - position) / PULSE_WIDTH) ** 2))
        for sign, position in pulses
        for direction in (-1, 1)
    )


def compute_loss(network: gon.Siren) -> Tensor:
    interior, initial, boundary = (2 * torch.rand(count, 2) - 1 for count in (1024, 256, 256))
    initial[:, 0], boundary[:, 1] = -1, boundary[:, 1].sign()
    wave = network.derivatives(interior, metric=(1, -(SPEED**2))).laplacian
    value, gradient, _ = network.derivatives(initial, order=1)
    residuals = [
        wave / 10,
        value - compute_solution(initial),
        gradient[..., 0] / 2,
        network(boundary),
    ]
    return sum(residual.square().mean() for residual in residuals)


def main(steps: int = 2500, out: Path = OUTPUT_DIRECTORY) -> None:
    torch.manual_seed(0)
    network = gon.Siren(2, 1, width=64, depth=3, frequency=6)
    gon.optimise(network, compute_loss, steps=steps, lr=2e-4)
    grid = gon.coordinate_grid((128, 128))
    prediction, target = network(grid).view(128, 128), compute_solution(grid).view(128, 128)
    print(f"relative error: {compute_relative_error(prediction, target):.2e}")
    panels = {"exact (time runs down)": target, "SIREN": prediction, "error": prediction - target}
    plot_panels(out / "wave_equation.png", panels, "RdBu")


if __name__ == "__main__":
    tyro.cli(main)
