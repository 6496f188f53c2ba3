"""The time and memory of whole commands as their input grows, and on very large inputs."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import gon
from eval.common import measure_process, run_subcommand, save_results
from gon.utils.coordinates import resample

IMAGE_SIZE = (240, 320)
TRAIN_FLAGS: tuple[Any, ...] = ("--steps", 5)


def measure_command(command: str) -> tuple[float, float]:
    """The seconds and peak megabytes of `gon COMMAND`."""
    flags = TRAIN_FLAGS if command.startswith(("train", "fit")) else ()
    return measure_process("-m", "gon", *command.split(), *flags, "--device", "cpu")


def make_smooth_signals(*shape: int) -> torch.Tensor:
    """Smooth random signals in [0, 1], of `shape` (N, C, *size)."""
    return resample(torch.rand(*shape[:2], *[8] * len(shape[2:])), shape[2:])


def write_random_image(path: str, height: int, width: int) -> None:
    """Write a smooth random RGB image."""
    pixels = (255 * make_smooth_signals(1, 3, height, width)[0]).byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)


def write_table(path: str, row_count: int, has_gaps: bool = False) -> None:
    values = make_smooth_signals(row_count, 1, 200)[:, 0]
    values[::100, 7] = torch.nan if has_gaps else 0.5
    table = np.column_stack([np.arange(row_count), values])
    header = ",".join(["id", *map(str, range(400, 600))])
    np.savetxt(path, table, "%.6g", ",", header=header, comments="")


def measure_all_commands(row_count: int, image_count: int) -> dict[str, tuple[float, float]]:
    """Write a table and a directory of images here, and run each command on them."""
    write_table("data.csv", row_count)
    write_table("gaps.csv", row_count, has_gaps=True)
    Path("data").mkdir()
    for index in range(image_count):
        write_random_image(f"data/{index}.jpg", *IMAGE_SIZE)
    Image.fromarray(np.random.default_rng(0).random(IMAGE_SIZE) < 0.5).save("mask.png")
    costs = {"reading the table": measure_process("-c", "import gon; gon.data.read('data.csv')")}
    for run, data, suffix in ("table", "data.csv", ".csv"), ("directory", "data", ""):
        incomplete_data = "gaps.csv" if suffix else "data --mask mask.png"
        for command in (
            f"train --data {data} --out {run}",
            f"evaluate {run} --data {data}",
            f"encode {run} {data} --out {run}.npz",
            f"decode {run} {run}.npz --out decoded{suffix}",
            f"reconstruct {run} {data} --out reconstructed{suffix}",
            f"anomalies {run} {data} --out {run}.png",
            f"inpaint {run} {incomplete_data} --refine 1 --out filled{suffix}",
            f"prior {run} --kind mixture",
        ):
            costs[f"{command.split()[0]}, {run}"] = measure_command(command)
    return costs


def measure_growth(row_count: int = 10_000, image_count: int = 100) -> None:
    """Each command on a table of 200 columns and on 320x240 JPEGs; then on ten times as many."""
    torch.manual_seed(0)
    costs = []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            costs.append(measure_all_commands(factor * row_count, factor * image_count))
    columns = ("command", "seconds", "MB", "seconds at 10x", "MB at 10x")
    rows = [dict(zip(columns, (title, *costs[0][title], *costs[1][title]))) for title in costs[0]]
    save_results("scale-growth", rows, "cpu")


def measure_large(divisor: int = 1) -> None:
    """Commands on very large inputs, whose sizes are divided by `divisor`."""
    torch.manual_seed(0)
    rng, costs = (
        np.random.default_rng(0),
        {"importing torch": measure_process("-c", "import torch")},
    )
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        np.save("long.npy", make_smooth_signals(100, 1, 100_000 // divisor)[:, 0])
        measure_command("train --data long.npy --out long")
        costs["evaluate, 100 signals of 100,000 points"] = measure_command(
            "evaluate long --data long.npy"
        )

        batch, batch_count = make_smooth_signals(1024 // divisor, 1, 64, 64).numpy(), 128 // divisor
        shape = (batch_count * len(batch), 1, 64, 64)
        array = np.lib.format.open_memmap("large.npy", "w+", np.float32, shape)
        for chunk in np.split(array, batch_count):
            chunk[:] = batch * rng.random()
        del array
        costs["train for 5 steps, a 2 GB array"] = measure_command(
            "train --data large.npy --out large"
        )

        size = 4000 // divisor, 6000 // divisor
        write_random_image("photo.jpg", *size)
        Image.fromarray(rng.random(size) < 0.9).save("mask.png")
        measure_command("train --data photo.jpg --out photo")
        costs["inpaint, 24 megapixels"] = measure_command(
            "inpaint photo photo.jpg --mask mask.png --out photo.png"
        )
        costs["fit for 5 steps, 24 megapixels"] = measure_command("fit photo.jpg --out fitted")
        np.save("volume.npy", make_smooth_signals(1, 1, *[max(5, 256 // divisor)] * 3)[0, 0])
        costs["fit for 5 steps, 256^3"] = measure_command("fit volume.npy --out volume")

        measure_command("train --out digits")
        digit = gon.data.read("mnist-sample").take([0])
        np.save("digit.npy", digit.masked_fill(torch.rand(28, 28) < 0.5, torch.nan))
        costs["inpaint, one digit"] = measure_command("inpaint digits digit.npy --out digit.png")
    rows = [{"command": title, "seconds": s, "MB": mb} for title, (s, mb) in costs.items()]
    save_results("scale-large", rows, "cpu")


if __name__ == "__main__":
    run_subcommand(measure_growth, measure_large)
