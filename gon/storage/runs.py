"""A run directory: its lock, and the files that it keeps beside the model."""

import contextlib
import io
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import nn

from gon.config import Conventions, Reading, Settings, deserialize, serialize
from gon.data import Frame, SignalDataset, read
from gon.data.dataset import SourceFormat
from gon.data.named import NAMES, SAMPLE
from gon.data.splits import compute_fingerprint, compute_row_digests, split_validation
from gon.optimization.backend import Backend
from gon.optimization.trainer import TrainerState
from gon.storage import migrations
from gon.storage.models import get_model_path, read_model
from gon.utils.errors import GonError
from gon.utils.files import (
    FORMAT,
    HELD_OUT_FILE,
    MODEL_FILE,
    PARTIAL_SUFFIX,
    RESUME_FILE,
    RUN_FILES,
    open_atomic,
    translate_read_errors,
)
from gon.utils.pca import PCA

LOCK_FILE = ".lock"
MAX_HELD_OUT_BYTES = 2**25  # the whole test set, for each named dataset


def choose_run_directory(name: str, resume: bool = False) -> Path:
    """The first of runs/NAME, runs/NAME-2, ... that is free; to resume, the last that is not."""
    previous = Path("runs", name)
    for number in itertools.count(1):
        directory = Path("runs", name if number == 1 else f"{name}-{number}")
        if not directory.exists():
            break
        previous = directory
    return previous if resume else directory


@contextlib.contextmanager
def lock_run_directory(directory: Path, may_exist: bool) -> Iterator[None]:
    """Be the only writer of `directory`. The lock is released however the process ends."""
    lock, is_new = FileLock(directory / LOCK_FILE, blocking=False), not directory.exists()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise GonError(f"another process is writing to {directory}") from None
    except OSError as error:
        raise GonError(f"cannot write to {directory}: {error.strerror}") from error
    try:
        if not may_exist and any((directory / name).exists() for name in RUN_FILES):
            raise GonError(
                f"{directory} already holds a run; pass resume (--resume), or another out (--out)"
            )
        for name in RUN_FILES:
            for leftover in directory.glob(f".{name}.*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        yield
    finally:
        if is_new and [path.name for path in directory.iterdir()] == [LOCK_FILE]:
            with contextlib.suppress(OSError):
                (directory / LOCK_FILE).unlink()
                directory.rmdir()
        lock.release()


@dataclass(frozen=True)
class Source:
    """Where a dataset is, and how to read it again."""

    location: str | None = SAMPLE  # a name or an absolute path; None for data from memory
    reading: Reading = Reading()
    size: tuple[int, ...] | None = None
    conventions: Conventions = Conventions()  # only those chosen before the data was read
    native: bool = False  # if so, `size` is that of the tiles
    shape: tuple[int, ...] | None = None  # of an RGB `init` model, so that grayscale reads as RGB

    def locate(self, data: Any, reading: Reading) -> "Source":
        """Point to `data`, unless it is None, by paths that work from any directory."""
        location = self.location if data is None else None
        if isinstance(data, str | Path):
            path, is_named = Path(data).expanduser(), isinstance(data, str) and data in NAMES
            location = str(path.absolute()) if path.exists() and not is_named else str(data)
        root = reading.data_root and reading.data_root.expanduser().absolute()
        return replace(self, location=location, reading=replace(reading, data_root=root))

    @property
    def dataset_name(self) -> str | None:
        return self.location if self.location in NAMES else None

    @property
    def exists(self) -> bool:
        location = self.location
        return bool(location and (location.partition(":")[0] in NAMES or Path(location).exists()))

    def read(self, split: str = "train", in_memory: Any = None) -> SignalDataset:
        if self.location is None and in_memory is None:
            raise GonError("the run's training data was passed from memory; pass it again")
        size = None if self.native else self.size
        frame = Frame(self.shape, size, self.conventions, own_size=self.native)
        return read(self.location or in_memory, self.reading, frame, split)


@dataclass(frozen=True)
class Checkpoint:
    """Everything that resuming needs."""

    settings: Settings
    backend: Backend
    source: Source
    fingerprint: str
    trainer: TrainerState
    finished: bool
    extends: bool = False  # whether the model file is that of an earlier, finished run
    best_error: float = math.inf  # on the validation set, and the weights that had it
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        state = serialize(replace(self, trainer=replace(self.trainer, tensors={}), best_weights={}))
        state["trainer"]["tensors"] = {name: t.cpu() for name, t in self.trainer.tensors.items()}
        state["best_weights"] = {name: t.cpu() for name, t in self.best_weights.items()}
        buffer = io.BytesIO()  # torch.save would report a full disk as an obscure error
        torch.save({"format": FORMAT, **state}, buffer)
        with open_atomic(directory / RESUME_FILE) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, directory: Path, model: nn.Module | None = None) -> "Checkpoint":
        """Format 1's tensors are loaded only if `model` is given, whose parameters name them."""
        with translate_read_errors(directory / RESUME_FILE, "a resume state"):
            state = torch.load(directory / RESUME_FILE, map_location="cpu", weights_only=True)
            checkpoint = deserialize(migrations.upgrade_resume(state), cls)
            if state["format"] == 1 and model is not None:  # it left buffers to the model file
                path, weights = directory / MODEL_FILE, model.state_dict()
                stored = read_model(path, "gon")[1] if path.exists() else weights
                parameters = {n: p.data for n, p in model.named_parameters() if p.requires_grad}
                tensors = {f"weights.{name}": stored[name] for name in weights}
                tensors |= migrations.name_format_1_tensors(state, parameters)
                checkpoint.trainer.tensors.update(tensors)
        return checkpoint


@dataclass(frozen=True)
class HeldOut:
    """Examples that the model never trained on; and the PCA, source and hash of those it did."""

    signals: SignalDataset
    pca: PCA | None
    source: Source
    fingerprint: str | None

    def save(self, directory: Path) -> None:
        example_bytes = self.signals.take_raw(slice(1)).nbytes
        signals = self.signals.subset(slice(max(4, MAX_HELD_OUT_BYTES // example_bytes)))
        metadata = {"title": signals.source, "labels": signals.label_names, "source": self.source}
        metadata |= {"fingerprint": self.fingerprint, "bits": signals.source_format.bits}
        values = {"values": signals.take_raw(), "names": signals.names, "labels": signals.labels}
        values |= self.pca._asdict() if self.pca else {}
        arrays: Any = {name: np.asarray(x) for name, x in values.items() if x is not None}
        with open_atomic(directory / HELD_OUT_FILE) as file:
            np.savez(file, format=FORMAT, about=json.dumps(serialize(metadata)), **arrays)

    @staticmethod
    def get_path(run: str | Path) -> Path:
        return get_model_path(run).with_name(HELD_OUT_FILE)

    @classmethod
    def find_data_location(cls, run: str | Path) -> str | None:
        with contextlib.suppress(Exception), np.load(cls.get_path(run)) as arrays:
            return _read_metadata(arrays)["source"]["location"]
        return None

    @classmethod
    def load(cls, run: str | Path) -> "HeldOut":
        if not (path := cls.get_path(run)).exists():
            raise GonError(f"{run} has no held-out examples; name an input")
        with translate_read_errors(path, "a run's held-out examples"), np.load(path) as arrays:
            metadata = _read_metadata(arrays)
            signals = SignalDataset(
                arrays["values"],
                metadata["title"],
                arrays["names"].tolist(),
                arrays.get("labels"),
                tuple(metadata["labels"]),
                SourceFormat(bits=metadata["bits"]),
            )
            fields = [torch.from_numpy(arrays[name]) for name in PCA._fields if name in arrays]
            source = deserialize(metadata["source"], Source)
            return cls(signals, PCA(*fields) if fields else None, source, metadata["fingerprint"])


def _read_metadata(arrays: Any) -> dict[str, Any]:
    return migrations.upgrade_held_out(int(arrays["format"]), json.loads(str(arrays["about"])))


def load_splits(
    run: str | Path, moved_to: Any = None, flag: str = "--data"
) -> tuple[SignalDataset, SignalDataset]:
    """Read a run's training and validation sets again, and check that they have not changed."""
    held_out = HeldOut.load(run)
    source = held_out.source.locate(moved_to, held_out.source.reading)
    if not source.exists:
        problem = f"is no longer at {source.location}" if source.location else "was not a file"
        raise GonError(f"the run's training data {problem}; say where it is with {flag}")
    signals = source.read()
    digests = compute_row_digests(signals)
    check_same_data(signals, digests, held_out.fingerprint, HeldOut.get_path(run).parent)
    return split_validation(signals, digests)


def check_same_data(
    signals: SignalDataset, digests: np.ndarray, fingerprint: str | None, directory: Path
) -> None:
    if fingerprint and not fingerprint.startswith(migrations.FORMAT_1_PREFIX):
        is_same = fingerprint == compute_fingerprint(signals, digests)
    else:
        is_same = _matches_format_1(signals, directory)
    if not is_same:
        raise GonError(
            f"{signals.source} is not the data that this run was trained on: "
            "its values or its labels differ"
        )


def _matches_format_1(signals: SignalDataset, directory: Path) -> bool:
    """Its fingerprint omits labels, and images now decode differently, so also compare names."""
    if not signals.source_format.bits and (directory / RESUME_FILE).exists():
        fingerprint = Checkpoint.load(directory).fingerprint
        is_format_1 = fingerprint.startswith(migrations.FORMAT_1_PREFIX)
        if is_format_1 and fingerprint != migrations.compute_format_1_fingerprint(signals):
            return False
    held_out = HeldOut.load(directory) if (directory / HELD_OUT_FILE).exists() else None
    if held_out is None or held_out.source.dataset_name:
        return True
    old = held_out.signals
    new = signals.subset(signals.get_permutation() if len(signals) >= 10 else slice(None))
    new = new.subset(slice(len(old)))
    labels = [(split.label_names, np.asarray(split.labels).tolist()) for split in (old, new)]
    return old.names == new.names and (not old.label_names or labels[0] == labels[1])
