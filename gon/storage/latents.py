"""Latent files: .npz files or tables, which name the model that wrote them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gon.config import Conventions, Reading
from gon.data import tables
from gon.model import BaseGON
from gon.storage.migrations import compute_digest
from gon.utils.errors import GonError
from gon.utils.files import FORMAT, check_format, open_atomic, translate_read_errors

LATENT_COLUMN = re.compile(r"z(\d+)(?:_([0-9a-f]{8}))?")


def get_model_id(model: BaseGON) -> str:
    return compute_digest(model.decoder).hex()[:8]


def get_column_names(model: BaseGON, axis_count: int, dim: int) -> list[str]:
    model_id = get_model_id(model)  # a table has no metadata to hold it
    return [f"size{i}" for i in range(axis_count)] + [f"z{i}_{model_id}" for i in range(dim)]


def save_latents(path: Path, arrays: dict[str, Any], model: BaseGON) -> None:
    with open_atomic(path) as file:
        np.savez(file, format=FORMAT, model=get_model_id(model), **arrays)


def load_latents(path: str | Path, model: BaseGON) -> Tensor:
    (file := LatentFile(path)).get_chunks(model)
    return file.latents


class LatentFile:
    """The `latents`, a native model's input `sizes`, and a `model_id`, which may be empty."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        with translate_read_errors(self.path, "a latent file"):
            is_table = self.path.suffix.lower() in tables.SUFFIXES
            values, sizes, self.model_id = (_read_table if is_table else _read_arrays)(self.path)
            self.latents = torch.from_numpy(values.astype(np.float32))
            self.sizes = [tuple(map(int, size)) for size in sizes if len(size)]

    def matches(self, model: BaseGON) -> bool:
        return not self.model_id or self.model_id == get_model_id(model)

    def get_chunks(self, model: BaseGON) -> tuple[list[Tensor], list[tuple[int, ...]]]:
        """Validate `latents`, and return chunks of them, without padding, and each one's size."""
        with translate_read_errors(self.path, "a latent file"):
            if not self.matches(model):
                raise GonError("another model made these latents, and only that one decodes them")
            pairs = zip(self.latents, self.sizes, strict=bool(self.sizes))
            chunks = [z[None, : model.resolution.get_layout(size).dim] for z, size in pairs]
            chunks = chunks or [model.layout.check_latents(self.latents)]
            if not len(self.latents) or not all(chunk.isfinite().all() for chunk in chunks):
                raise GonError("its latents are empty, or contain NaN or infinity")
        return chunks, self.sizes or [model.config.size]


def _read_arrays(path: Path) -> tuple[np.ndarray, Any, str]:
    with np.load(path) as arrays:
        check_format(int(arrays.get("format", FORMAT)))
        return arrays["latents"], arrays.get("sizes", ()), str(arrays.get("model", ""))


def _read_table(path: Path) -> tuple[np.ndarray, Any, str]:
    table, values, _, _ = tables.read_table(path, Reading(), Conventions(), None)
    matches = enumerate(map(LATENT_COLUMN.fullmatch, table.columns))
    if not (columns := sorted((int(match[1]), i, match[2]) for i, match in matches if match)):
        raise GonError("it has no columns named z0, z1 and so on")
    sizes = values[:, [name in ("size0", "size1", "size2") for name in table.columns]]
    return values[:, [index for _, index, _ in columns]], sizes, columns[0][2] or ""
