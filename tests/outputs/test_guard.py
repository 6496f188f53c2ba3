from pathlib import Path

import numpy as np
import pytest

import gon
from gon.outputs.guard import check_output_path
from gon.utils.files import SIGNAL_FILES
from tests.helpers import get_saved_step, make_gaussian_images, save_image, to_uint8


@pytest.fixture
def photos():
    for index, image in enumerate(to_uint8(make_gaussian_images(12, 8, 8))):
        save_image(f"photos/{index}.png", image)


def test_data_and_run_files_are_protected_even_with_force(run_cli, tiny_options, photos):
    for name in "set", "other", "locked":
        np.save(f"{name}.npy", make_gaussian_images(12, 8, 8))
    Path("locked.npy").chmod(0o444)
    Path("link.npy").symlink_to("set.npy")
    Path("photos/0.png").rename("elsewhere.png")
    Path("photos/0.png").symlink_to("../elsewhere.png")
    gon.train("set.npy", "arrays", **tiny_options | {"steps": 1})
    gon.train("photos", "images", **tiny_options | {"steps": 1})
    for command, message in {
        "sample arrays --out set.npy": "training data",
        "sample arrays --out link.npy": "training data",
        "sample images --out photos/3.png": "training data",
        "sample images --out elsewhere.png": "training data",
        "encode arrays set.npy --out images/held_out.npz": "part of a run",
        "prior arrays --out images/model.safetensors": "a model",
        "sample arrays --out locked.npy": "read-only",
        "reconstruct arrays photos --out elsewhere.png": "an input",
        "inpaint arrays photos --mask other.npy --out other.npy": "an input",
        "export arrays --out other.npy": "not a directory",
    }.items():
        path = Path(command.split()[-1])
        expected = path.read_bytes()
        with pytest.raises(SystemExit, match=message):
            run_cli(*command.split(), *["--force"] * ("export" not in command))
        assert path.read_bytes() == expected


@pytest.mark.parametrize("name", ["a.npy", "a.png"])
def test_existing_file_needs_force(run_cli, digits_run, name):
    save_image("a.png", np.zeros((4, 4), np.uint8))
    np.save("a.npy", [1])
    with pytest.raises(SystemExit, match="--force"):
        run_cli("sample", digits_run, "--count", 1, "--out", name)
    run_cli("sample", digits_run, "--count", 1, "--out", name, "--force")
    assert Path(name).stat().st_size > 500


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_preview_is_replaced_without_force(run_cli, digits_run, name):
    run_cli("sample", digits_run, "--count", 2, "--seed", 0, "--out", name)
    previous = Path(name).read_bytes()
    run_cli("sample", digits_run, "--count", 2, "--seed", 1, "--out", name)
    assert Path(name).read_bytes() != previous


@pytest.mark.parametrize("name", ["samples_t0.8/", "samples_t0.8", "v1.final/", "empty.dir"])
def test_directory_name_may_contain_a_dot(run_cli, digits_run, name):
    Path("empty.dir").mkdir()
    run_cli("sample", digits_run, "--count", 2, "--out", name)
    assert sorted(path.name for path in Path(name).iterdir()) == ["00000.png", "00001.png"]


def test_unknown_suffix_is_a_directory_only_where_no_file_is_possible():
    assert check_output_path("model.onnx", [""], Path("run")).suffix == ""
    with pytest.raises(gon.GonError, match=r"a\.jpg must end in \.png"):
        check_output_path("a.jpg", SIGNAL_FILES, Path("run"))


def test_run_directories_and_previews_are_not_data(run_cli, tiny_options, photos, monkeypatch):
    monkeypatch.chdir("photos")
    gon.train(".", **tiny_options)
    for _ in range(2):
        run_cli("sample", "runs/photos", "--out", "samples.png")
    assert len(gon.data.read(".")) == 12
    gon.train(".", resume=True, steps=14)
    assert get_saved_step("runs/photos") == 14
    for data, out, message in ("runs/photos", "other", "a run directory"), (".", ".", "own dir"):
        with pytest.raises(gon.GonError, match=message):
            gon.train(data, out)
