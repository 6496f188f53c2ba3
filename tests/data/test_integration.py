"""Inputs keep their size, layout, units and precision through training and the commands."""

import csv
import json
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch.testing import assert_close

import gon
from gon.data import read
from gon.data.arrays import restore_layout
from gon.data.tables import escape_formula
from tests.data.samples import (
    TINY_RUN,
    make_mixed_scales,
    make_pixels,
    make_sines,
    read_pixels,
    save_image,
)

STORED = Path(__file__).parents[1] / "stored"
FITTING_RUN = TINY_RUN | {"steps": 150, "width": 32, "batch_size": 32, "lr": 1e-3}


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def model():
    """An untrained grayscale model, which is also saved as model.safetensors."""
    gon.save(model := gon.GON((1, 8, 8), 4, 8, 2), "model.safetensors")
    return model


@pytest.fixture
def table_rows():
    """A table with a gap, an unused text column and formulas; and a run on it."""
    header = ["sample", "origin", "=note", *(f"{400 + 2 * index}" for index in range(32))]
    rows = [
        [f"s{index}", ("-north", "south")[index % 2], f"@{index}, né", *map(repr, row.tolist())]
        for index, row in enumerate(make_sines(40))
    ]
    rows[0][0], rows[1][9] = "=HYPERLINK(1)", ""
    with Path("table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    gon.train("table.csv", "run", **TINY_RUN)
    return [list(map(escape_formula, row)) for row in (header, *rows)]


@pytest.mark.parametrize("framing", ["stretch", "crop", "pad"])
def test_file_pil_image_and_tensor_have_one_latent(framing, capsys):
    save_image("a.png", pixels := make_pixels(45, 30, 3))
    gon.train(make_pixels(12, 3, 8, 8) / 255, "run", framing=framing, **TINY_RUN)
    model, tensor = gon.load("run"), torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    expected = model.encode(tensor)
    assert ("cuts 33%" in capsys.readouterr().err) == (framing == "crop")
    for source in "a.png", Image.open("a.png"), pixels:
        assert_close(model.encode(source), expected)
    result = model.reconstruct("a.png")
    assert result.shape == tensor.shape
    assert result.isnan().float().mean() == pytest.approx(1 / 3 if framing == "crop" else 0)
    if framing == "stretch":  # as the ONNX page documents
        resized = torch.nn.functional.interpolate(tensor, (8, 8), mode="area")
        assert_close(model.encode(resized), expected)


def test_format_1_model_crops_files_and_stretches_arrays(capsys):
    model = gon.load(STORED / "format-1/global")  # of 6x7
    save_image("wide.png", pixels := make_pixels(6, 21))
    assert_close(model.encode("wide.png"), model.encode(pixels[:, 7:14]))
    assert "cuts 67%" in capsys.readouterr().err
    assert_close(model.encode(pixels), model.encode(pixels.reshape(6, 7, 3).mean(2) / 255))


def test_format_1_directory_run_resumes_unless_files_changed():
    for name in "intact", "changed":
        shutil.copytree(STORED / "format-1/folder", name)
    gon.train("intact/photos", "intact/run", resume=True, steps=6, device="cpu")
    Path("changed/photos/a/0.png").unlink()
    with pytest.raises(gon.GonError, match="not the data"):
        gon.train("changed/photos", "changed/run", resume=True, steps=6, device="cpu")


def test_model_stores_background_but_no_file_names():
    alphas = make_pixels(12, 8, 8)
    for index, alpha in enumerate(alphas):
        save_image(f"sprites/{index}.png", np.dstack([np.full_like(alpha, 255), alpha]))
    gon.train("sprites", "run", **TINY_RUN)
    assert_close(gon.load("run").encode("sprites/3.png"), gon.load("run").encode(alphas[3]))
    assert b"3.png" not in Path("run/model.safetensors").read_bytes()


def test_each_image_keeps_its_size(run_cli, model):
    sizes = [(8, 8), (20, 10), (5, 7)]
    for index, size in enumerate(sizes):
        save_image(f"images/{index}.png", make_pixels(*size))
    assert [result.shape[1:] for result in model.reconstruct("images")] == sizes
    run_cli("reconstruct", "model.safetensors", "images", "--out", "results")
    assert [Image.open(path).size[::-1] for path in sorted(Path("results").iterdir())] == sizes
    scores = json.loads(run_cli("evaluate", "model.safetensors", "--data", "images", "--json"))
    assert scores["size"] == "5x7 to 20x10"
    with pytest.raises(SystemExit, match="several sizes"):
        run_cli("reconstruct", "model.safetensors", "images", "--out", "results.npy")


@pytest.mark.parametrize("layout", ["NHW", "NHWC", "HWN", "HW"])
def test_array_keeps_its_layout(run_cli, model, layout):
    images = torch.rand(3 if "N" in layout else 1, 1, 8, 8)
    np.save("input.npy", restore_layout(images, layout))
    run_cli(
        "reconstruct", "model.safetensors", "input.npy", "--layout", layout, "--out", "output.npy"
    )
    assert_close(np.load("output.npy"), restore_layout(model.reconstruct(images), layout).numpy())


def test_signed_tiff_keeps_its_units(run_cli):
    tifffile.imwrite("input.tif", make_pixels(12, 6, 7).astype(np.int16) - 1128)
    gon.train("input.tif", "run", **TINY_RUN)
    run_cli("reconstruct", "run", "input.tif", "--out", "output.tif")
    result = read_pixels("output.tif")
    assert result.shape == (12, 6, 7, 1) and -1100 < result.mean() < -900


@pytest.mark.parametrize("channels", [1, 3])
def test_inpainting_keeps_16_bit_values(run_cli, channels):
    levels = np.random.default_rng(0).integers(4096, size=(12, 8, 8, channels), dtype=np.uint16)
    Path("images").mkdir()
    for index, image in enumerate(levels):
        imagecodecs.imwrite(f"images/{index}.png", image)
    gon.train("images", "run", **TINY_RUN)
    save_image("mask.png", observed := np.tile(np.arange(8) < 5, (8, 1)))
    run_cli("inpaint", "run", "images/0.png", "--mask", "mask.png", "--out", "filled.png")
    filled = imagecodecs.imread("filled.png").reshape(8, 8, -1)
    assert_array_equal(filled[observed], levels[0][observed])
    assert 1000 < filled[~observed].mean() < 3000


def test_measured_channels_are_fitted_and_scored_in_their_units_without_clamping():
    offsets = np.random.default_rng(1).uniform(-0.2, 0.2, (120, 1))
    values = np.stack([101325 + 500 * (make_sines() + offsets), 0.5 + 0.3 * make_sines()], 1)
    model = gon.train(values, "run", **FITTING_RUN)
    rmse = np.sqrt(np.square(model.reconstruct(values).numpy() - values).mean((0, 2)))
    assert (rmse < values.std((0, 2)) / 5).all()
    float32_step = 1e-7 * values.max((0, 2))
    assert (
        abs(gon.evaluate(model, values)["rmse_of_each"] - rmse) < 0.01 * rmse + float32_step
    ).all()
    assert model.reconstruct(values + np.c_[[300, 0]]).max() > model.config.high[0] + 50


def test_columns_of_mixed_scale_are_fitted_in_their_units():
    values = make_mixed_scales()
    gon.train(values, "run", **FITTING_RUN | {"steps": 400})
    errors = gon.load("run").reconstruct(values).numpy() - values
    assert (errors.std(0) < values.std(0) / 5).all()


def test_positions_missing_in_every_example_stay_missing():
    values, is_missing = make_sines(), torch.arange(32) < 8
    values[:, :8] = values[5, 20] = -9999
    gon.train(values, "run", missing=-9999, **TINY_RUN)
    model = gon.load("run")
    for result in model.reconstruct(values), model.sample(3)[:, 0], model.inpaint(values[4:6]):
        assert (result.isnan() == is_missing).all()
    assert (model.sample(1, size=64)[0, 0].isnan() == is_missing.repeat_interleave(2)).all()
    assert np.isfinite(list(gon.evaluate(model, values).values())).all()


def test_cross_entropy_needs_values_in_unit_range():
    assert gon.train(make_pixels(12, 8, 8) / 255, "pixels", loss="bce", **TINY_RUN).config.bounded
    with pytest.raises(gon.GonError, match=r"bce.* 0 to 1"):
        gon.train(make_sines(), "sines", loss="bce", **TINY_RUN)


def test_excessive_labels_are_dropped(capsys):
    np.savez("data.npz", x=make_sines(2001, 4), y=np.arange(2001))
    assert gon.train("data.npz", "run", **TINY_RUN).config.labels == ()
    assert "2,001 labels" in capsys.readouterr().err


def test_changed_training_data_raises(run_cli):
    np.savez("data.npz", x=make_sines(), y=np.arange(120) % 2)
    gon.train("data.npz", "run", **TINY_RUN)
    np.savez("data.npz", x=make_sines(), y=1 - np.arange(120) % 2)
    for command in "prior run --kind gaussian", "train --out run --resume --steps 99":
        with pytest.raises(SystemExit, match="not the data"):
            run_cli(*command.split())
    Path("data.npz").rename("moved.npz")
    with pytest.raises(SystemExit, match=r"no longer at .*data\.npz.*--training-data"):
        run_cli("evaluate", "run", "--samples", 8, "--data", "moved.npz")


def test_table_results_keep_rows_and_columns(run_cli, table_rows):
    run_cli("reconstruct", "run", "table.csv", "--out", "output.csv")
    actual = read_rows("output.csv")
    assert actual[0] == table_rows[0]
    assert [row[:3] for row in actual] == [row[:3] for row in table_rows]
    expected = gon.load("run").reconstruct("table.csv")
    assert_allclose(np.array(actual)[1:, 3:].astype(float), expected, atol=1e-6)
    assert read("output.csv").names == read("table.csv").names

    run_cli("inpaint", "run", "table.csv", "--out", "filled.csv")
    filled = read_rows("filled.csv")
    assert abs(float(filled[2][9])) < 2
    filled[2][9] = ""
    assert filled == table_rows


def test_latents_and_samples_are_written_as_tables(run_cli, table_rows):
    run_cli("encode", "run", "table.csv", "--out", "latents.csv")
    header, *rows = read_rows("latents.csv")
    assert header[:3] == ["name", "label", "error"]
    assert [row[:2] for row in rows] == [row[:2] for row in table_rows[1:]]
    expected = gon.load("run").encode("table.csv")
    assert_allclose(np.array(rows)[:, 3:].astype(float), expected, atol=1e-5)
    run_cli("sample", "run", "--count", 3, "--out", "samples.tsv")
    samples = read("samples.tsv")
    assert (len(samples), samples.source_format.table.columns) == (3, table_rows[0][3:])


def test_plot_shows_input_and_result_over_the_header_axis(run_cli, table_rows, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda figure, _: figures.append(figure))
    run_cli("reconstruct", "run", "table.csv", "--count", 2, "--out", "plot.png")
    first, second = figures[0].axes
    original, result = first.lines
    assert (original.get_xdata()[[0, -1]].tolist(), second.get_title()) == ([400, 462], "s1")
    assert_allclose(original.get_ydata(), make_sines(1)[0], atol=1e-6)
    assert_allclose(result.get_ydata(), gon.load("run").reconstruct("table.csv")[0], atol=1e-5)


@pytest.mark.parametrize("name", ["latents.npz", "latents.csv"])
def test_latents_decode_only_with_their_model(run_cli, model, name):
    gon.save(gon.GON((1, 8, 8), 4, 8, 2), "other.safetensors")
    np.save("input.npy", images := torch.rand(3, 1, 8, 8))
    run_cli("encode", "model.safetensors", "input.npy", "--out", name)
    run_cli("decode", "model.safetensors", name, "--out", "output.npy")
    assert_close(np.load("output.npy"), model.reconstruct(images).numpy())
    with pytest.raises(SystemExit, match="another model"):
        run_cli("decode", "other.safetensors", name, "--out", "other.npy")


def test_single_signal_is_fitted_per_channel():
    signal = np.array([[101325], [0.5]]) + np.array([[500], [0.01]]) * make_sines(2, 64)
    result = gon.fit(signal, steps=150, width=16, depth=2, frequency=4, lr=2e-3).render().cpu()
    assert (np.std(result.numpy() - signal, 1) < signal.std(1) / 5).all()


@pytest.mark.parametrize("native", [False, True])
def test_rgb_model_fine_tunes_on_grayscale_splits_and_resumes(native):
    for index, pixels in enumerate(make_pixels(12, 16, 16, 3)):
        save_image(f"rgb/{index}.png", pixels)
        for split in "train", "test":
            save_image(f"gray/{split}/{('cat', 'dog')[index % 2]}/{index}.png", pixels[..., 0])
    gon.train("rgb", "parent", native=native, steps=1, batch_size=2, width=16, prior="gaussian")
    gon.train("gray", "child", init="parent", steps=1, batch_size=2, prior="gaussian")
    config = gon.train(out="child", resume=True, steps=2).config
    assert (config.shape[0], config.labels) == (3, ("cat", "dog"))


def test_rare_value_is_accepted_in_a_validation_row():
    values = np.c_[make_mixed_scales(20, 4), np.zeros(20)]
    values[read(values).get_permutation()[0], -1] = 500
    assert gon.train(values, "run", **TINY_RUN).config.high[-1] >= 500


def test_unquantized_images_can_be_padded():
    assert not gon.train(torch.rand(12, 8, 8), "run", framing="pad", **TINY_RUN).config.bounded
