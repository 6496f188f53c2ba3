import gzip
import hashlib
import struct
import urllib.error
from pathlib import Path

import pytest

from gon import GonError
from gon.config import Reading
from gon.data import read


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def fail_request(*args, **kwargs):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr("urllib.request.urlopen", fail_request)


def test_bundled_sample():
    training, test = read("mnist-sample:train"), read("mnist-sample", split="all")
    assert (len(training), len(test), test.shape) == (6000, 1000, (1, 28, 28))
    assert (training.labels[:3].tolist(), test.labels[:3].tolist()) == ([5, 0, 4], [7, 2, 1])


def test_misspelled_name_gets_a_suggestion():
    with pytest.raises(GonError, match="did you mean cifar10"):
        read("CIFAR-10")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mnist", "train-images-idx3-ubyte.gz.*root/MNIST/raw"),
        ("cifar100", "cifar-100-python.tar.gz in root"),
    ],
)
def test_download_error_names_files_and_directory(name, advice):
    with pytest.raises(GonError, match=advice):
        read(name, Reading(data_root=Path("root")))


def test_interrupted_extraction_is_repeated(monkeypatch):
    (directory := Path("root/MNIST/raw")).mkdir(parents=True)
    contents = {
        "t10k-images-idx3-ubyte": struct.pack(">4i", 0x803, 2, 3, 3) + bytes(range(18)),
        "t10k-labels-idx1-ubyte": struct.pack(">2i", 0x801, 2) + bytes([4, 7]),
    }
    resources = []
    for name, data in contents.items():
        (directory / name).write_bytes(data[:-1])
        (directory / f"{name}.gz").write_bytes(archive := gzip.compress(data))
        resources.append((f"{name}.gz", hashlib.md5(archive).hexdigest()))
    monkeypatch.setattr("torchvision.datasets.MNIST.resources", resources)
    signals = read("mnist", Reading(data_root=Path("root")))
    assert signals.take_raw().flatten().tolist() == list(range(18))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mnist", (1, 28, 28)), ("fashion-mnist", (1, 28, 28)), ("cifar10", (3, 32, 32))],
)
def test_full_datasets(name, shape, data_root):
    signals = read(name, Reading(data_root=data_root))
    assert (len(signals), signals.shape, len(signals.label_names)) == (10_000, shape, 10)
