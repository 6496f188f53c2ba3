"""Reading and writing files without losing any."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from gon.utils.errors import GonError, prefix_errors, summarize_error

FORMAT = 4  # of every stored file
MODEL_FILE, RESUME_FILE, HELD_OUT_FILE = "model.safetensors", "resume.pt", "held_out.npz"
RUN_FILES = MODEL_FILE, RESUME_FILE, HELD_OUT_FILE
TABLE_FILES = (".csv", ".tsv")
SIGNAL_FILES = (".png", ".gif", ".npy", *TABLE_FILES, ".tif", "")  # no suffix means a directory
GRID_MARKER = "A sheet drawn by gon"
PARTIAL_SUFFIX = ".partial"
RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8)  # seconds


class FileInUse(GonError):
    """Windows replaces no file that another program has open."""


def check_format(version: int) -> None:
    if version > FORMAT:
        raise GonError(f"it has format {version}, newer than this release's {FORMAT}; upgrade gon")


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("gon", appauthor=False)


def is_run_directory(directory: Path) -> bool:
    model, *others = ((directory / name).exists() for name in RUN_FILES)
    return any(others) or (model and any(directory.glob("events.out.tfevents.*")))


def is_preview_grid(image: Any) -> bool:
    """Whether gon wrote a PIL image as a preview. A GIF's comment is bytes."""
    return image.info.get("comment") in (GRID_MARKER, GRID_MARKER.encode())


def check_writable(path: Path) -> None:
    """Replacing a file needs no write permission on it, so the system would allow it."""
    if path.is_file() and not path.stat().st_mode & 0o222:
        raise GonError(f"{path} is read-only")


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically. A replaced file keeps its permissions."""
    check_writable(path)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("w+b") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    except OSError as error:
        raise GonError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _replace_with_retries(new: Path, old: Path) -> None:
    """Virus scanners and indexers briefly lock new files on Windows."""
    for seconds in RETRY_DELAYS:
        try:
            new.replace(old)
            return
        except PermissionError:
            time.sleep(seconds)
    raise FileInUse(f"cannot replace {old}: it is protected, or open in another program")


@contextlib.contextmanager
def translate_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Name the file in any error. Parsers raise all sorts of errors on broken ones."""
    if not path.exists():
        raise GonError(f"{path} does not exist")
    try:
        with prefix_errors(path):
            yield
    except (GonError, MemoryError):
        raise
    except Exception as error:
        raise GonError(f"{path} is damaged or is not {kind} ({summarize_error(error)})") from error
