import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images, make_sine_waves


@pytest.mark.parametrize(
    ("command", "size", "frame_count"),
    [
        ("sample --count 6 --label 3 --out a.png", (340, 226), 1),
        ("interpolate set/0.png set/1.png --steps 5 --out a.png", (428, 84), 1),
        ("interpolate set --loop --steps 4 --method linear --out a.gif", (280, 280), 15),
        ("interpolate --corners --steps 4 --method linear --out a.png", (342, 342), 1),
        ("vary set/0.png --count 16 --out a.png", (342, 342), 1),
        ("vary --relabel 7 2 --count 4 --out a.png", (342, 84), 1),
        ("interpolate --count 2 --steps 3 --method linear --size 240 --out a.gif", (240, 240), 3),
        ("sample --count 1 --size 40 50 --out a.png", (50, 40), 1),
        ("vary --count 4 --size 30 --out a.png", (62, 62), 1),
        ("reconstruct set/0.png --size 112 112 --out a.png", (226, 112), 1),
        ("reconstruct set --size 40 --out a.gif", (40, 40), 5),
    ],
)
def test_preview_is_enlarged_unless_size_is_given(
    run_cli, digits_run, files, command, size, frame_count
):
    name, *flags = command.split()
    with Image.open(run_cli(name, digits_run, *flags).strip()) as image:
        assert (image.size, image.n_frames) == (size, frame_count)
        assert np.asarray(image.convert("L")).std() > 20


@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 20), "NCL"), ((5, 6, 7), "NDHW"), ((6, 7, 5), "NHWC")]
)
def test_commands_handle_other_signals(run_cli, tiny_options, shape, layout):
    np.save("set.npy", np.random.default_rng(0).normal(50, 9, (20, *shape)))
    model = gon.train(
        "set.npy", "run", layout=layout, prior="gaussian", **tiny_options | {"steps": 2}
    )
    for command in "sample a.png", "reconstruct a.png", "vary a.gif", "interpolate a.gif --steps 2":
        name, out, *flags = command.split()
        run_cli(name, "run", "--count", 2, "--out", out, *flags)
        assert min(Image.open(out).size) >= 32
    run_cli("reconstruct", "run", "set.npy", "--layout", layout, "--out", "results")
    actual = np.stack([np.load(path) for path in sorted(Path("results").iterdir())])
    assert_close(actual, model.reconstruct("set.npy", layout=layout).numpy())


@pytest.mark.parametrize("run_path", ["run", "alone.safetensors"])
def test_samples_replace_missing_held_out_examples(run_cli, tiny_options, run_path):
    model = gon.train(make_gaussian_images(15, 8, 8), "run", prior="gaussian", **tiny_options)
    shutil.copy("run/model.safetensors", "alone.safetensors")
    run_cli("interpolate", run_path, "--steps", 3, "--method", "linear", "--out", "path.npy")
    assert_close(np.load("path.npy")[::2], model.render(model.sample_latents(4, seed=0)).numpy())
    run_cli("vary", run_path, "--count", 3, "--out", "variations.npy")
    assert np.load("variations.npy").shape == (3, 1, 8, 8)


@pytest.mark.parametrize("out", ["a.png", "a.npy", "results/"])
@pytest.mark.parametrize(
    "command",
    ["sample --count", "vary --count", "interpolate --steps", "interpolate --corners --steps"],
)
def test_huge_count_is_rejected_before_any_latent_is_made(
    run_cli, digits_run, monkeypatch, command, out
):
    for name in "interpolation.path", "interpolation.corners", "GON.sample_latents":
        monkeypatch.setattr(f"gon.{name}", None)
    name, *flags = command.split()
    with pytest.raises(SystemExit, match="exceed the limit"):
        run_cli(name, digits_run, *flags, 10_000_000, "--out", out)


def test_unfinished_run_samples_from_a_prior_of_its_data(run_cli, tiny_options):
    def interrupt(report, model):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gon.train(make_sine_waves(60, 8), "run", callback=interrupt, **tiny_options)
    run_cli("sample", "run", "--count", 4, "--seed", 0, "--out", "a.npy")
    model = gon.load("run")
    assert_close(np.load("a.npy"), model.sample(4, seed=0).numpy())
    assert model.prior.name == "mixture"
    shutil.copy("run/model.safetensors", "alone.safetensors")
    with pytest.raises(SystemExit, match=r"no prior.*gon prior"):
        run_cli("sample", "alone.safetensors", "--out", "b.npy")


def test_sampling_a_codec_is_an_error_that_names_the_fix(run_cli):
    path = Path(__file__).parents[1] / "stored/format-2/codec-pictures"
    with pytest.raises(SystemExit, match="without --quality"):
        run_cli("sample", path, "--out", "a.png")


@pytest.mark.parametrize("has_header", [True, False])
def test_table_samples_have_labels_and_stay_non_negative(run_cli, tiny_options, has_header):
    labels = np.arange(120) % 3 // 2
    values = np.random.default_rng(0).exponential(size=(120, 6)) + 8 * labels[:, None]
    header = "a,b,c,d,e,f,class" * has_header
    np.savetxt("table.csv", np.c_[values, labels], "%g", ",", header=header, comments="")
    options = tiny_options | {"steps": 60, "label_column": "class" if has_header else 6}
    model = gon.train("table.csv", "run", prior="mixture", **options)
    for count in 300, 20:
        run_cli("sample", "run", "--count", count, "--seed", 0, "--out", f"{count}.csv")
    assert Path("300.csv").read_bytes().startswith(Path("20.csv").read_bytes())
    samples = model.read("300.csv")
    assert samples.label_names == ("0", "1") and 0.25 < samples.labels.mean() < 0.42
    assert samples.take().min() == 0
    assert ((samples.take().mean((1, 2)) > 5).numpy() == samples.labels).mean() > 0.95
    run_cli("sample", "run", "--count", 9, "--seed", 0, "--label", 1, "--out", "one.csv")
    assert_close(model.read("one.csv").take(), model.sample(9, seed=0, label=1))
