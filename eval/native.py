"""A native model: trained on one directory of photographs, and scored on another."""

import shutil
from pathlib import Path

import tyro

import gon
from eval.common import PICTURES, RUNS, measure_call, measure_process, save_results
from eval.scale import write_random_image
from gon.outputs.previews import make_comparison_grid


def main(
    training: Path,
    test: Path,
    seconds: float = 300,
    large_size: tuple[int, int] = (4000, 6000),
    device: str = "auto",
) -> None:
    """`gon reconstruct` is also timed on a synthetic image of `large_size`."""
    directory = RUNS / "native"
    shutil.rmtree(directory, ignore_errors=True)
    run, large_path = directory / "run", directory / "large.jpg"
    model = gon.train(training, run, native=True, max_seconds=seconds, device=device)
    scores, image = gon.jobs.compare(model, run, test), model.read(test).take([0])
    write_random_image(str(large_path), *large_size)
    arguments = "reconstruct", run, large_path, "--out", directory / "output", "--device", device
    large_seconds, large_megabytes = measure_process("-m", "gon", *arguments)
    row = {
        "PSNR": scores["psnr"],
        "PSNR of per-cell PCA": scores["baselines"]["pca"]["psnr"],
        "dimensions per cell": model.layout.cell_dim,
        "seconds per image": measure_call(lambda: model.reconstruct(image)),
        "large image: seconds": large_seconds,
        "large image: MB": large_megabytes,
    }
    save_results("native", [row], device)
    crops = [version[..., -256:, :256].cpu() for version in (image, model.reconstruct(image))]
    make_comparison_grid(crops, model.config).save(PICTURES / "native.png")


if __name__ == "__main__":
    tyro.cli(main)
