from pathlib import Path

import pytest

from gon import GonError
from gon.config import Conventions
from gon.data import Frame, read
from tests.data.samples import GRAY, save_image

VERSION_1 = Frame(conventions=Conventions(reader_version=1))


def test_subdirectories_are_labels_and_system_files_are_ignored():
    for name in "all/dogs/b.png", "all/cats/z.png", "all/cats/a.png":
        save_image(f"root/{name}", GRAY)
    for name in ".DS_Store", "Thumbs.db", "all/cats/._a.png", "__MACOSX/a.png", "LICENSE":
        Path("root", name).parent.mkdir(exist_ok=True)
        Path("root", name).write_bytes(b"not an image")
    Path("root/all/loop").symlink_to("..")
    signals = read("root")
    assert signals.names == ["all/cats/a.png", "all/cats/z.png", "all/dogs/b.png"]
    assert (signals.labels.tolist(), signals.label_names) == ([0, 0, 1], ("cats", "dogs"))


def test_numbered_files_are_in_numeric_order():
    names = ["day2/frame2.png", "day2/frame10.png", "day10/frame1.png"]
    for name in names:
        save_image(f"root/{name}", GRAY)
    assert read("root").names == names
    assert read("root", frame=VERSION_1).names == sorted(names)
    assert read("root", frame=Frame((1, 8, 8), conventions=VERSION_1.conventions)).names == names


@pytest.mark.parametrize(("parent", "test_name"), [(".", "test"), ("archive", "Val")])
def test_split_directories_are_not_labels(parent, test_name):
    for split in "train", test_name:
        for label in "cat", "dog":
            save_image(f"root/{parent}/{split}/{label}/{split}.png", GRAY)
    for split, name in ("train", "train"), ("test", test_name):
        signals = read("root", split=split)
        assert signals.names == [f"cat/{name}.png", f"dog/{name}.png"]
        assert signals.label_names == ("cat", "dog")
    assert len(read("root", split="all")) == 4
    assert len(read("root", frame=VERSION_1, split="train").label_names) == 4


def test_train_without_test_is_a_label():
    for label in "bus", "train":
        save_image(f"root/{label}/a.png", GRAY)
    assert read("root", split="train").label_names == ("bus", "train")


def test_every_file_is_read_or_reported(capsys):
    for name, image_format in ("a.png", "PNG"), ("b.tga", "TGA"), ("c", "JPEG"), ("d.pcx", "PCX"):
        save_image(f"root/{name}", GRAY, format=image_format)
    assert read("root").names == ["a.png", "b.tga", "c"]
    assert "d.pcx" in capsys.readouterr().err
    assert read("root", frame=VERSION_1).names == ["a.png"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.nc", "NetCDF.*xarray"),
        ("a.nii.gz", "NIfTI.*nibabel"),
        ("a.wav", "audio"),
        ("a.h5", "HDF5.*h5py"),
        ("a.xlsx", "save it as CSV"),
    ],
)
def test_unsupported_format_error_names_a_conversion(name, advice):
    Path("root").mkdir()
    with pytest.raises(GonError, match="root contains no images"):
        read("root")
    Path("root", name).write_bytes(bytes(99))
    for source in f"root/{name}", "root":
        with pytest.raises(GonError, match=advice):
            read(source)
