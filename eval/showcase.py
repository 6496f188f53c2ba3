"""Render the README's image from a run."""

from pathlib import Path

import torch
import tyro
from torch.nn.functional import interpolate

import gon
from eval.common import PICTURES

ZOOM = 4


def main(run: Path, count: int = 10) -> None:
    """Rows: held-out examples; then, decoded at 4x, their reconstructions, samples and a morph."""
    model = gon.load(run)
    images = gon.jobs.read_inputs(model, run).take(slice(count))
    latents = model.encode(images)
    rows = [latents, model.sample_latents(count, 0), model.interpolate(*latents[:2], count)]
    size = [ZOOM * axis_length for axis_length in model.config.size]
    decoded = model.render(torch.cat(rows), size)
    gon.show(torch.cat([interpolate(images, size), decoded]), count).save(PICTURES / "showcase.png")


if __name__ == "__main__":
    tyro.cli(main)
