import re
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images, needs_constriction, save_image

pytestmark = needs_constriction
NAME_PARTS = ["..", ".", "/", "\\", "a", "A", "C:", ".png", ".jpg", "~1", "nul", "CONIN$", " ", "é"]


def train_codec(data, output_directory="run", **options):
    defaults = {"quality": 3, "steps": 1, "width": 8, "depth": 1, "batch_size": 4, "device": "cpu"}
    return gon.train(data, output_directory, **defaults | options)


def make_rgb_images(count, *size):
    return torch.cat([make_gaussian_images(count, *size) for _ in range(3)], 1)


def make_pixels(*size):
    return (255 * make_rgb_images(1, *size))[0].permute(1, 2, 0).byte().numpy()


def round_trip(model, data, out="restored"):
    blob, figures = gon.codec.compress_dataset(model, data)
    gon.codec.decompress_to(model, blob, Path(out))
    return figures


def list_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


@pytest.mark.parametrize(
    ("size", "other_size"),
    [((70,), (5000,)), ((40, 40), (1, 75)), ((8, 12, 8), (5, 9, 17))],
    ids=str,
)
def test_decompress_equals_reconstruct_at_any_size(size, other_size):
    model = train_codec(20 + 5 * make_gaussian_images(30, *size), quality=4, steps=3)
    for signals in (
        20 + 5 * make_gaussian_images(3, *size),
        20 + 5 * make_gaussian_images(2, *other_size),
    ):
        actual = torch.stack(gon.load("run").decompress(model.compress(signals)))
        assert_close(actual, model.reconstruct(signals))
        assert (actual - signals).square().mean().sqrt() < 0.3
    assert (model.encode(signals) % 1 == 0).all()


def test_tiling_does_not_change_bytes(codec, monkeypatch):
    blobs = codec.compress(image := make_rgb_images(1, 70, 90))
    expected = codec.decompress(blobs)
    monkeypatch.setattr("gon.resolution.TILE_POINTS", 24**2)
    assert codec.compress(image) == blobs
    assert_close(codec.decompress(blobs), expected)


def test_outliers_round_trip():
    model = train_codec(make_gaussian_images(30, 64) - 2)
    for magnitude in 30, 1e4, 1e30:
        signals = magnitude * torch.randn(2, 1, 50)
        actual = torch.stack(model.decompress(model.compress(signals)))
        assert (actual - signals).abs().max() < 1 + 1e-5 * magnitude


def test_directory_round_trips_with_names_and_reported_psnr(run_cli, codec):
    sizes = {"a/one.png": (30, 41), "a/two.bmp": (9, 9), "b/é.png": (30, 41)}
    for name, size in sizes.items():
        save_image(f"images/{name}", make_pixels(*size))
    output = run_cli("compress", "codec", "images", "--out", "images.gon")
    run_cli("decompress", "codec", "images.gon", "--out", "restored")
    assert f"{Path('images.gon').stat().st_size:,} bytes" in output
    assert list_files("restored") == ["a/one.png", "a/two.png", "b/é.png"]
    errors = []
    for name, restored_name in zip(sizes, list_files("restored")):
        expected = np.asarray(Image.open(f"images/{name}")) / 255
        errors.append(
            np.mean((np.asarray(Image.open(f"restored/{restored_name}")) / 255 - expected) ** 2)
        )
    reported_psnr = float(re.search(r"([\d.]+) dB", output)[1])
    assert reported_psnr == pytest.approx(-10 * np.log10(errors).mean(), abs=0.006)
    with pytest.raises(SystemExit, match="several sizes"):
        run_cli("decompress", "codec", "images.gon", "--out", "restored.npy")


def test_every_image_is_restored_and_keeps_its_own_name(codec):
    levels = {"a.jpg": 60, "a.png": 180, "b.tga": 100, "c": 140}
    for name, level in levels.items():
        options = {} if "." in name else {"format": "JPEG"}
        save_image(f"images/{name}", np.full((16, 16, 3), level, np.uint8), **options)
    round_trip(codec, "images")
    actual = {path.name: np.mean(Image.open(path)) for path in Path("restored").iterdir()}
    expected = {"a~0.png": 60, "a.png": 180, "b.png": 100, "c.png": 140}
    assert actual == pytest.approx(expected, abs=10)


def test_alpha_is_restored(codec):
    colors, alpha = make_pixels(16, 24), np.tile(np.uint8([0, 128, 255]).repeat(8), (16, 1))
    save_image("images/opaque.png", colors)
    save_image("images/sprite.png", np.dstack([colors, alpha]))
    round_trip(codec, "images")
    assert Image.open("restored/opaque.png").mode == "RGB"
    actual = np.asarray(Image.open("restored/sprite.png"), float)
    np.testing.assert_array_equal(actual[..., 3], alpha)
    for level in 128, 255:
        assert abs(actual[..., :3] - colors)[alpha == level].mean() < 20


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "u2"), ("tif", "f4")])
def test_image_files_keep_format_and_units(suffix, dtype):
    for index, image in enumerate(
        500 + 3000 * make_gaussian_images(12, 16, 16)[:, 0]
    ):  # 12-bit values
        save_image(f"scans/{index}.{suffix}", image.numpy().astype(dtype))
    figures = round_trip(train_codec("scans", quality=5), "scans")
    assert list_files("restored") == list_files("scans")
    expected, actual = gon.data.read("scans"), gon.data.read("restored")
    assert (actual.bits, actual.shape) == (expected.bits, expected.shape)
    rmse = (actual.take() - expected.take()).square().mean().sqrt()
    assert rmse == pytest.approx(figures["rmse"], rel=0.01) and rmse < 0.1 * expected.take().std()


def test_failed_decompression_leaves_no_output(run_cli, codec, monkeypatch):
    for name, size in ("a", 16), ("b", 24):
        save_image(f"images/{name}.png", make_pixels(size, size))
    run_cli("compress", "codec", "images", "--out", "images.gon")
    paths, render = {*Path().rglob("*")}, gon.GON.render

    def render_first_image_only(model, latents, size):
        if size == (24, 24):
            raise gon.GonError("out of memory")
        return render(model, latents, size)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="out of memory"):
        patch.setattr(gon.GON, "render", render_first_image_only)
        run_cli("decompress", "codec", "images.gon", "--out", "restored")
    assert {*Path().rglob("*")} == paths
    Path("restored").mkdir()
    run_cli("decompress", "codec", "images.gon", "--out", "restored")
    assert list_files("restored") == ["a.png", "b.png"]


@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(NAME_PARTS)).map("".join), min_size=1, max_size=8))
@example(["a", "a.png/b", "A.png", "a~0.png"])
def test_paths_are_relative_distinct_and_valid_on_windows(names):
    paths = [*map(PureWindowsPath, gon.codec.choose_paths(names, ".png"))]
    assert len(set(paths)) == len(names)
    assert not set(paths) & {parent for path in paths for parent in path.parents}
    for path in paths:
        assert not path.anchor and path.suffix == ".png"
        stems = {part.partition(".")[0].rstrip().lower() for part in path.parts}
        assert all(part.strip(". ") for part in path.parts) and not stems & {"nul", "conin$"}


def test_names_omit_common_directory(codec):
    paths = [Path(name).absolute() for name in ("private/photo.jpg", "private/old/photo.jpg")]
    for path in paths:
        save_image(path, make_pixels(20, 20))
    for count in 1, 2:
        contents = gon.codec.container.unpack(gon.codec.compress_dataset(codec, paths[:count])[0])
        assert contents.names == ["photo.jpg", "old/photo.jpg"][:count]


def test_array_keeps_layout_and_values(codec):
    round_trip(codec, images := np.stack([make_pixels(12, 20), make_pixels(12, 20)]), "all.npy")
    assert_close(np.load("all.npy"), codec.reconstruct(images).numpy())
    round_trip(codec, fields := make_rgb_images(2, 12, 20))
    assert_close(np.load("restored/00001.npy"), codec.reconstruct(fields)[1].numpy())


def test_table_rows_are_restored_under_their_ids():
    rows = enumerate((make_gaussian_images(12, 40)[:, 0] + 3).tolist())
    Path("table.csv").write_text("\n".join(",".join([f"part {i}", *map(str, x)]) for i, x in rows))
    round_trip(model := train_codec("table.csv"), "table.csv")
    assert_close(np.load("restored/part 7.npy"), model.reconstruct("table.csv")[7:8].numpy())


def test_label_column_is_not_compressed():
    signals = make_gaussian_images(30, 40)[:, 0].numpy() + 3
    np.savetxt("labeled.txt", np.column_stack([np.arange(30) % 2, signals]))
    np.savetxt("unlabeled.txt", signals)
    model = train_codec("labeled.txt", label_column=0)
    assert model.compress("labeled.txt") == model.compress("unlabeled.txt")


def test_unsupported_input_is_rejected(codec, digits):
    incomplete = make_rgb_images(12, 16, 16)
    incomplete[3, 0, 2, 2] = torch.nan
    save_image("color.png", make_pixels(16, 16))
    for call, message in [
        (lambda: codec.compress(incomplete, gaps=True), "example 3.*gap"),
        (lambda: train_codec(incomplete, gaps=True), "gaps, which a codec"),
        (lambda: codec.compress(255 * make_rgb_images(1, 16, 16)), "units"),
        (lambda: train_codec(digits[:12], "gray").compress("color.png"), "in color"),
        (lambda: gon.GON((1, 28, 28), width=8).compress(digits[:1]), "not a codec"),
        (lambda: codec.decompress(["a.gon"]), "not the bytes"),
    ]:
        with pytest.raises(gon.GonError, match=message):
            call()


def test_files_are_portable_between_gpu_and_cpu(gpu):
    gpu_model = train_codec(make_rgb_images(12, 40, 40), steps=3, device="cuda")
    cpu_model, image = gon.load("run"), make_rgb_images(1, 30, 50)
    for blobs in gpu_model.compress(image), cpu_model.compress(image):
        actual, expected = gpu_model.decompress(blobs)[0].cpu(), cpu_model.decompress(blobs)[0]
        assert_close(actual, expected, atol=2e-3, rtol=0)
    assert round_trip(gpu_model, image)["psnr"] > 25


def test_checkpoint_is_archived_once_it_compresses(run_cli):
    images, checkpoints = make_rgb_images(24, 16, 16), {}

    def load_checkpoint(report, model):
        checkpoints[report.step] = gon.load("run")

    train_codec(images, steps=3, checkpoint_every=1, callback=load_checkpoint)
    gon.load("run").compress(images[:1])
    assert not [*Path("run").glob("model-*")]
    Path("early.gon").write_bytes(checkpoints[1].compress(images[:1])[0])
    run_cli("decompress", "run", "early.gon", "--out", "early.npy")
    assert_close(np.load("early.npy"), checkpoints[1].reconstruct(images[:1]).numpy())


def test_files_decompress_after_resume(run_cli):
    np.save("images.npy", images := make_rgb_images(24, 16, 16))
    expected = {}

    def compress_checkpoint(report, model):
        run_cli("compress", "run", "images.npy", "--out", f"{report.step}.gon")
        expected[report.step] = gon.load("run").reconstruct(images)

    first = train_codec(images, steps=2, checkpoint_every=1, callback=compress_checkpoint)
    Path("finished.gon").write_bytes(blob := first.compress(images)[0])
    expected["finished"] = first.reconstruct(images[:1])
    with pytest.raises(gon.GonError, match="run directory keeps it"):
        gon.train(images, "run", resume=True, steps=10).decompress(blob)
    for name in 1, "finished":
        run_cli("decompress", "run", f"{name}.gon", "--out", f"{name}.npy")
        assert_close(np.load(f"{name}.npy"), expected[name].numpy())


def test_every_split_directory_is_compressed(codec):
    for split in "train", "test":
        save_image(f"images/{split}/a.png", make_pixels(16, 24))
    round_trip(codec, "images")
    assert Path("restored/train/a.png").exists() and Path("restored/test/a.png").exists()
