"""The codec's rate and distortion, from real files, beside published curves and Pillow's codecs."""

import io
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

import gon
from eval.common import (
    PICTURES,
    RUNS,
    Row,
    describe_hardware,
    measure_process,
    run_subcommand,
    save_results,
)
from eval.scale import write_random_image
from gon.data import Frame, SignalDataset, read
from gon.evaluation.metrics import compute_psnr
from gon.outputs.previews import to_pil_image

PUBLISHED = json.loads(Path(__file__).with_name("published_curves.json").read_text("utf-8"))
QUALITIES = (1, 2, 3, 4, 5)
COMPARED_RATES = {"cifar10": (1.11, 2.11), "kodak": (0.48, 0.65)}  # bits per pixel
RATE_TICKS = (0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7)
PILLOW_QUALITIES = {
    "JPEG": (10, 20, 35, 55, 75),
    "WEBP": (5, 25, 50, 75, 85),
    "AVIF": (25, 40, 55, 70),
}
TUNED_QUALITIES = {"AVIF for PSNR": (20, 30, 38, 46, 55)}  # for photographs
PILLOW_OPTIONS = {"AVIF for PSNR": {"subsampling": "4:4:4", "advanced": {"tune": "psnr"}}}


def train_codec(data: str, quality: int, seconds: float, device: str) -> Path:
    """Train one point's model, unless an earlier call has."""
    directory = RUNS / f"codec-{Path(data).name}-{quality}-{seconds:g}s"
    if not (directory / "hardware").exists():
        shutil.rmtree(directory, ignore_errors=True)
        gon.train(data, directory, quality=quality, max_seconds=seconds, device=device)
        (directory / "hardware").write_text(describe_hardware(device))
    return directory


def compute_uint8_psnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(compute_psnr(((actual.float() - expected.float()) / 255).square().mean()))


def iter_images(dataset: SignalDataset) -> Iterator[torch.Tensor]:
    return (image for rows in dataset.iter_slices() for image in dataset.take_raw(rows))


def score_codec(directory: Path, test: SignalDataset, in_one_file: bool, device: str) -> Row:
    model, start = gon.load(directory, device), time.perf_counter()
    blobs = [gon.codec.compress_dataset(model, test)[0]] if in_one_file else model.compress(test)
    middle, outputs, end = time.perf_counter(), model.decompress(blobs), time.perf_counter()
    bpp = 8 * sum(map(len, blobs)) / test.point_count
    pixels = ((255 * output.cpu()).round() for output in outputs)
    return {
        "method": "GON",
        "quality": model.config.quality,
        "bpp": bpp,
        "PSNR": np.mean([*map(compute_uint8_psnr, pixels, iter_images(test))]),
        "size over estimate": bpp / gon.evaluate(model, test, ssim=False)["bpp"],
        "seconds to compress a file": (middle - start) / len(blobs),
        "seconds to decompress": (end - middle) / len(blobs),
        "trained on": (directory / "hardware").read_text(),
    }


def score_pillow(test: SignalDataset, method: str, quality: int) -> Row:
    """A file for each image, with Pillow's defaults apart from `PILLOW_OPTIONS`."""
    byte_count, psnrs, options = 0, [], PILLOW_OPTIONS.get(method, {})
    for image in iter_images(test):
        to_pil_image(image).save(
            file := io.BytesIO(), method.split()[0], quality=quality, **options
        )
        byte_count += file.tell()
        decoded = torch.from_numpy(np.array(Image.open(file))).movedim(2, 0)
        psnrs.append(compute_uint8_psnr(decoded, image))
    bpp = 8 * byte_count / test.point_count
    return {"method": method, "quality": quality, "bpp": bpp, "PSNR": np.mean(psnrs)}


def record_comparison(name: str, rows: list[Row], test: SignalDataset, device: str) -> None:
    for method, qualities in (
        PILLOW_QUALITIES | (TUNED_QUALITIES if name == "kodak" else {})
    ).items():
        rows += [score_pillow(test, method, quality) for quality in qualities]
    save_results(f"compression-{name}", rows, device)
    plot_curves(name, rows)


def plot_curves(name: str, rows: list[Row]) -> None:
    curves: dict[str, Any] = {}
    for row in (row for row in rows if "," not in row["method"]):
        curve = curves.setdefault(row["method"], {"bpp": [], "psnr": []})
        curve["bpp"].append(row["bpp"])
        curve["psnr"].append(row["PSNR"])
    figure = Figure((6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    for method, curve in (curves | PUBLISHED[name]).items():
        psnrs = np.interp(COMPARED_RATES[name], curve["bpp"], curve["psnr"], np.nan, np.nan)
        print(f"{method}: {psnrs.round(2)} dB at {COMPARED_RATES[name]} bpp")
        style: dict[str, Any] = {"linestyle": "--" if "source" in curve else "-", "linewidth": 1}
        style |= {"color": "black", "linewidth": 2, "marker": "o"} if method == "GON" else {}
        axes.plot(curve["bpp"], curve["psnr"], label=method.replace("WEBP", "WebP"), **style)
    rates = [row["bpp"] for row in rows]
    axes.set(xscale="log", xlim=(0.9 * min(rates), 1.1 * max(rates)))
    axes.set_ylim(min(curves["GON"]["psnr"]) - 4, max(curves["GON"]["psnr"]) + 2)
    ticks = [rate for rate in RATE_TICKS if min(rates) < rate < max(rates)]
    axes.set_xticks(ticks, [*map(str, ticks)])
    axes.minorticks_off()
    axes.set(xlabel="bits per pixel", ylabel="PSNR (dB)", title=f"{name} (dashed: published)")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left")
    figure.savefig(PICTURES / f"compression-{name}.png", dpi=100)


def measure_cifar10(
    seconds: float = 300, qualities: tuple[int, ...] = QUALITIES, device: str = "auto"
) -> None:
    """The whole test set in one file."""
    test = read("cifar10:test")
    runs = [train_codec("cifar10", quality, seconds, device) for quality in qualities]
    rows = [score_codec(run, test, True, device) for run in runs]
    rows.append(score_codec(runs[-1], test, False, device) | {"method": "GON, a file each"})
    record_comparison("cifar10", rows, test, device)


def measure_kodak(
    training: Path,
    test: Path,
    seconds: float = 300,
    qualities: tuple[int, ...] = QUALITIES,
    device: str = "auto",
) -> None:
    """Train on one directory of photographs, and write a file for each image of another."""
    images = read(test, frame=Frame(own_size=True))
    runs = [train_codec(str(training), quality, seconds, device) for quality in qualities]
    rows = [score_codec(run, images, False, device) for run in runs]
    record_comparison("kodak", rows, images, device)


def measure_large(
    training: Path, seconds: float = 300, size: tuple[int, int] = (4000, 6000), device: str = "auto"
) -> None:
    """The time and peak memory of each command, on one large photograph at the highest quality."""
    run, directory = (
        train_codec(str(training), QUALITIES[-1], seconds, device),
        RUNS / "codec-large",
    )
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    write_random_image(str(directory / "large.jpg"), *size)
    rows = []
    for command, source, output in (
        ("compress", "large.jpg", "large.gon"),
        ("decompress", "large.gon", "restored"),
    ):
        arguments = run, directory / source, "--out", directory / output, "--device", device
        elapsed, megabytes = measure_process("-m", "gon", command, *arguments)
        rows.append({"command": command, "seconds": elapsed, "MB": megabytes})
    save_results("compression-large", rows, device)


if __name__ == "__main__":
    run_subcommand(measure_cifar10, measure_kodak, measure_large)
