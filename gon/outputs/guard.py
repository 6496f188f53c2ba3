"""Deciding, before any work, whether a command may write to `--out`."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from gon.data.directories import walk_files
from gon.storage.runs import HeldOut
from gon.utils import files
from gon.utils.errors import GonError


class DirectoryPath(Path):
    """Writers select the format by `suffix`, which for a directory is empty, whatever its name."""

    suffix = ""

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)


def check_output_path(
    out: str | Path, suffixes: Sequence[str], run: Path, inputs: Iterable = (), force: bool = False
) -> Path:
    """Return `out` if it can be written, and has one of `suffixes` ("" allows a directory)."""
    path = Path(out).expanduser()
    is_directory = str(out).endswith(("/", os.sep)) or path.is_dir() or not any(suffixes)
    if is_directory or path.suffix[1:2].isdigit():  # as in samples_t0.8
        path = DirectoryPath(path)
    if path.suffix.lower() not in suffixes:
        kinds = (f"end in {suffix}" if suffix else "be a directory/" for suffix in suffixes)
        raise GonError(f"--out {out} must {' or '.join(kinds)}")
    if path.is_dir() and any(path.iterdir()):
        raise GonError(f"--out {out} is a directory that is not empty")
    if path.is_file():
        _check_replaceable(path, run, inputs, force)
    parent = next(filter(Path.exists, path.absolute().parents), path)  # none, for a missing drive
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise GonError(f"cannot write --out {out}: {parent} is not a writable directory")
    return path


def _check_replaceable(path: Path, run: Path, inputs: Iterable, force: bool) -> None:
    target, is_preview = path.resolve(), False
    if not path.suffix:
        raise GonError(f"--out {path} is a file, not a directory")
    is_run_file = target.name in files.RUN_FILES and files.is_run_directory(target.parent)
    if is_run_file or path.suffix.lower() == ".safetensors":
        raise GonError(f"--out {path} is a model or a part of a run, which is never overwritten")
    files.check_writable(path)
    with contextlib.suppress(Exception), Image.open(path, formats=("PNG", "GIF")) as image:
        is_preview = files.is_preview_grid(image)
    sources = [(name, "an input") for name in inputs]
    for name, role in [*sources, (HeldOut.find_data_location(run), "the run's training data")]:
        # A preview in a data directory is not read as data.
        is_searched = (source := Path(name or "").expanduser()).is_dir() and not is_preview
        candidates = walk_files(source) if name and is_searched else [source]
        if any(file.is_file() and path.samefile(file) for file in candidates):
            raise GonError(f"--out {path} would overwrite {role}; choose another name")
    if not (force or is_preview):
        raise GonError(f"--out {path} already exists; choose another name, or pass --force")
