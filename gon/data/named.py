"""The standard datasets, by name."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gon.data.dataset import SignalDataset
from gon.utils.errors import GonError, summarize_error
from gon.utils.files import get_cache_directory

SAMPLE = "mnist-sample"
NAMES = (SAMPLE, "mnist", "fashion-mnist", "cifar10", "cifar100")
CLASS_NAMES = dict(zip(NAMES[1:], ("MNIST", "FashionMNIST", "CIFAR10", "CIFAR100")))


def read_named(name: str, split: str, root: Path | None) -> SignalDataset:
    """The "train" or "test" split, downloaded on first use."""
    if name == SAMPLE:
        with np.load(Path(__file__).with_name("mnist_sample.npz")) as arrays:
            images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"]
        return SignalDataset(images[:, None], name).with_labels(labels)
    root = Path(root or os.environ.get("GON_DATA_ROOT") or get_cache_directory()).expanduser()
    dataset = _load_torchvision(name, split == "train", root)
    images = np.asarray(dataset.data)
    images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    signals = SignalDataset(images, name).with_labels(dataset.targets)
    return signals if name == "mnist" else replace(signals, label_names=tuple(dataset.classes))


def _load_torchvision(name: str, train: bool, root: Path) -> Any:
    from torchvision import datasets  # takes seconds, and the bundled sample does not need it

    cls = getattr(datasets, CLASS_NAMES[name])
    with contextlib.suppress(Exception):
        return cls(root, train=train)
    archives = dict(getattr(cls, "resources", ()))  # only the MNIST classes have these
    directory = root / cls.__name__ / "raw" if archives else root
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):  # ranks on one host share the directory
            for archive, md5 in archives.items():  # torchvision trusts a truncated extraction
                if datasets.utils.check_integrity(directory / archive, md5):
                    datasets.utils.extract_archive(directory / archive)
            return cls(root, train=train, download=True)
    except Exception as error:
        files = f"{', '.join(archives)} from {cls.mirrors[0]}" if archives else cls.url
        raise GonError(
            f"could not download {name} ({summarize_error(error)}). Put {files} in {directory}, "
            "or point --data-root at a copy"
        ) from error
