"""Sample data for the tests of gon.data."""

from pathlib import Path

import numpy as np
from PIL import Image

from gon.config import Reading
from gon.data import Frame, read

GRAY = np.add.outer(np.arange(16) * 8, np.arange(24) * 4).astype(np.uint8)
RGB = np.stack([GRAY, 255 - GRAY, GRAY // 2], -1)
TINY_RUN = {"steps": 2, "width": 16, "depth": 2, "batch_size": 8, "prior": "gaussian"}


def save_image(name, pixels, mode=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(name, **options)


def read_pixels(source, frame=Frame(own_size=True)):
    """Return (N, H, W, C) floats."""
    return read(source, frame=frame).take().permute(0, 2, 3, 1).numpy()


def read_text(text, name="table.csv", **options):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read(name, Reading(**options))


def format_csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def make_sines(count=120, length=32):
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (count, 1))
    return np.sin(phases + np.linspace(0, 6, length))


def make_mixed_scales(count=200, column_count=12):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(count, 3)) @ generator.normal(size=(3, column_count))
    return values * np.logspace(-3, 4, column_count)


def make_pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
