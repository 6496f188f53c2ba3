"""Memory-mapped arrays, and the cache of decoded directories."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from gon.data.dataset import SignalDataset, SourceFormat
from gon.utils.files import get_cache_directory, open_atomic

VERSION = 3
MAX_BYTES = 2**31  # excluding the entry in use


def stack_on_disk(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """`np.stack` into a temporary file. It is in the cache, since /tmp is often in memory."""
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
        return np.memmap(file, mode="r", **_write_arrays(file, arrays))


def _write_arrays(file: IO[bytes], arrays: Iterable[np.ndarray]) -> dict:
    count = 0
    for array in arrays:
        file.write(array.tobytes())
        count += 1
    file.flush()
    return {"dtype": array.dtype.str, "shape": (count, *array.shape)}


def drop_equal_channels(images: np.ndarray) -> np.ndarray:
    """One channel, if all are equal, as in grayscale images that were saved as RGB."""
    is_gray = images.shape[1] == 1 or all((image == image[:1]).all() for image in images)
    return images[:, :1] if is_gray else images


def iter_decoded(images: SignalDataset) -> Iterator[np.ndarray]:
    for batch in images.iter_batches("Decoding"):
        yield from ((255 * batch).round().byte() if images.bits == 8 else batch).numpy()


def read_cached(
    directory: Path, files: Sequence[Path], settings: object, read: Callable[[], SignalDataset]
) -> SignalDataset:
    """`read()`, decoded once for as long as `files` and `settings` are unchanged."""
    root = get_cache_directory() / "folders"
    root.mkdir(0o700, parents=True, exist_ok=True)
    root.chmod(0o700)  # it holds copies of the user's images, and may predate this mode
    stamps = [(file.relative_to(directory).as_posix(), _get_stamp(file)) for file in files]
    entry = root / f"{hashlib.sha256(ascii((VERSION, settings, stamps)).encode()).hexdigest()}.json"
    with FileLock(root / ".lock"):
        if entry.exists() and entry.with_suffix(".bin").exists():
            metadata = json.loads(entry.read_text())
        else:
            images = read()
            with open_atomic(entry.with_suffix(".bin")) as file:
                metadata = {"array": _write_arrays(file, iter_decoded(images))}
            metadata |= {"names": images.names, "format": vars(images.source_format)}
        values = np.memmap(entry.with_suffix(".bin"), mode="r", **metadata["array"])
        channels = metadata.get("channels") or drop_equal_channels(values).shape[1]
        owner = [str(directory.resolve()), ascii(settings)]
        with open_atomic(entry) as file:  # which also makes it the newest entry
            file.write(json.dumps(metadata | {"channels": channels, "owner": owner}).encode())
        for path in entry, entry.with_suffix(".bin"):
            path.chmod(0o600)
        _prune_cache(entry, owner)
    source_format = SourceFormat(**metadata["format"])
    names = metadata["names"]
    return SignalDataset(values[:, :channels], str(directory), names, source_format=source_format)


def _prune_cache(current: Path, owner: list[str]) -> None:
    """Delete the entries of deleted or modified directories, and the oldest above the limit."""
    retained, total_bytes = {".lock", current.stem}, 0
    for entry in sorted(current.parent.glob("*.json"), key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(OSError, ValueError, KeyError):
            entry_owner = owner if entry == current else json.loads(entry.read_text())["owner"]
            if entry_owner != owner and Path(entry_owner[0]).exists():
                total_bytes += entry.with_suffix(".bin").stat().st_size
                retained |= {entry.stem} if total_bytes <= MAX_BYTES else set()
    for path in current.parent.iterdir():
        if path.stem not in retained:
            with contextlib.suppress(OSError):  # Windows cannot delete a mapped file
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _get_stamp(file: Path) -> tuple[int, ...] | None:
    # A program that rewrites a file can restore its mtime, but not its ctime.
    stat = file.stat() if file.exists() else None
    return stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
