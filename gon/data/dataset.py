"""A dataset of signals, which may be larger than memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gon.config import Framing, ModelConfig, per_axis
from gon.data.framing import crop_or_pad, get_framed_size, resolve_size
from gon.data.gaps import resample_with_gaps
from gon.data.image_collection import ImageCollection, map_images
from gon.data.labels import encode_labels
from gon.data.tables import Table
from gon.utils.errors import MAX_SIGNAL_VALUES, GonError, check_example, format_shape
from gon.utils.messages import track_progress

BATCH_VALUES = 2**21


@dataclass(frozen=True)
class SourceFormat:
    """How an input was stored, so that results can be written in the same format."""

    layout: str | None = None  # of an array
    bits: int | None = None  # of images: 8 or 16, or 32 for values in their own units
    background: float | None = None  # the level that images are composited over
    table: Table | None = None


@dataclass(frozen=True, eq=False)
class SignalDataset:
    """A view of some rows of an (N, C, *size) array, or of images that may differ in size.

    A missing value is NaN, and uint8 represents [0, 1].
    """

    values: np.ndarray | Tensor | ImageCollection
    source: str  # the name in messages
    row_names: Sequence[str] | None = None
    row_labels: np.ndarray | None = None  # indices into `label_names`
    label_names: tuple[str, ...] = ()
    source_format: SourceFormat = SourceFormat()
    size: tuple[int, ...] | None = None  # to resample to, after `framing`
    framing: Framing = "stretch"
    only_shrink: bool = False
    missing: float | None = None  # a sentinel value to read as NaN
    mask: Callable[[np.ndarray], Tensor] | None = None  # rows to where they are observed
    redraw: Callable[[np.ndarray], Tensor] | None = None  # rows to new random transforms of them
    units_checked_for: ModelConfig | None = None
    rows: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.rows is None:
            object.__setattr__(self, "rows", np.arange(len(self.values)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def channels(self) -> int:
        return (
            self.values.channels
            if isinstance(self.values, ImageCollection)
            else self.values.shape[1]
        )

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        """The distinct sizes that `take` returns."""
        return list(dict.fromkeys(size for size, _ in self.get_size_runs()))

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = self.sizes
        if others:
            raise GonError(
                f"{self.source} has several sizes, such as {format_shape(first)} and "
                f"{format_shape(others[0])}; pass --size H W, or write to a directory"
            )
        return self.channels, *first

    @property
    def bits(self) -> int | None:
        """The bit depth of images, or 8 for a uint8 array."""
        is_uint8 = str(getattr(self.values, "dtype", "")).endswith("uint8")
        return self.source_format.bits or (8 if is_uint8 else None)

    @property
    def point_count(self) -> int:
        return sum(count * math.prod(size) for size, count in self.get_size_runs())

    @property
    def names(self) -> list[str]:
        return [self.row_names[row] if self.row_names else str(row) for row in self.rows]

    @property
    def labels(self) -> np.ndarray | None:
        return None if self.row_labels is None else self.row_labels[self.rows]

    def get_output_sizes(self, size: Any) -> list[tuple[int, ...]]:
        return [resolve_size(size, input_size) for input_size in self.sizes]

    def resize(self, size: int | Sequence[int]) -> "SignalDataset":
        size = per_axis("size", size, len(self.sizes[0]))
        check_example((self.channels, *size), self.source, MAX_SIGNAL_VALUES)
        return replace(self, size=size, only_shrink=False)

    def limit_size(self, size: tuple[int, ...]) -> "SignalDataset":
        """Downsample to at most `size`. Refinement fits a smaller signal at its own size."""
        if self.size and not self.only_shrink:
            return replace(self, size=tuple(map(min, self.size, size)))
        return replace(self, size=size, only_shrink=True)

    def to_grayscale(self) -> "SignalDataset":
        assert isinstance(self.values, ImageCollection)
        return replace(self, values=replace(self.values, channels=1))

    def with_labels(self, labels: Any) -> "SignalDataset":
        indices, names = encode_labels(labels, self.source)
        return replace(self, row_labels=indices, label_names=names)

    def subset(self, index: Any) -> "SignalDataset":
        return replace(self, rows=self.rows[index])

    def subsample(self, count: int) -> "SignalDataset":
        """A deterministic random subset, in the original order."""
        return self if len(self) <= count else self.subset(np.sort(self.get_permutation()[:count]))

    def get_permutation(self) -> np.ndarray:
        # The legacy generator's stream is frozen, so splits survive a NumPy upgrade.
        return np.random.RandomState(0).permutation(len(self))

    def take_raw(self, index: Any = slice(None)) -> Tensor:
        """Return (N, C, *size): uint8 if the stored values are, and otherwise floats."""
        rows, values = self.rows[index], self.values
        if isinstance(values, ImageCollection):
            _ = self.subset(index).shape  # raises if the sizes differ

            def load_row(row: int) -> Tensor:
                image = values.load(row, None if self.mask else self.size)
                image = image if self.bits == 8 else to_float(image)
                return self._transform(image, np.array([row]))

            return torch.cat(map_images(load_row, rows, values.pages[0].source))
        if isinstance(values, Tensor):
            is_contiguous = len(rows) and (np.diff(rows) == 1).all()
            index = slice(rows[0], rows[-1] + 1) if is_contiguous else torch.from_numpy(rows)
            return self._transform(values[index], rows)
        dtype = np.uint8 if values.dtype == np.uint8 else np.float32
        with np.errstate(over="ignore"):  # `check` reports overflow
            batch = torch.from_numpy(np.ascontiguousarray(values[rows], dtype))
            return self._transform(batch, rows)

    def take(self, index: Any = slice(None)) -> Tensor:
        """Return (N, C, *size) floats."""
        return to_float(self.take_raw(index))

    def iter_slices(self) -> Iterator[slice]:
        """Index ranges of one signal size each, with at most about `BATCH_VALUES` values."""
        start = 0
        for size, count in self.get_size_runs():
            stored_size = (
                size if isinstance(self.values, ImageCollection) else self.values.shape[2:]
            )
            step = max(1, BATCH_VALUES // self.channels // max(map(math.prod, (size, stored_size))))
            for first in range(start, start + count, step):
                yield slice(first, min(first + step, start + count))
            start += count

    def iter_batches(self, title: str | None = None) -> Iterator[Tensor]:
        """A `title` enables the progress bar."""
        slices = list(self.iter_slices())
        return map(self.take, track_progress(slices, title) if title else slices)

    def check(self, gaps: bool, advice: str = "if it is a gap, pass --gaps") -> "SignalDataset":
        """Raise on an infinite value, or on NaN unless `gaps` is true."""
        original = replace(self, size=None)
        is_integer = self.bits in (8, 16) or "int" in str(getattr(self.values, "dtype", ""))
        for rows in track_progress([] if is_integer else list(original.iter_slices()), "Checking"):
            batch = original.take(rows)
            if all(map(math.isfinite, batch.aminmax())):
                continue
            if len(invalid := (batch.isinf() if gaps else ~batch.isfinite()).nonzero()):
                problem = "an infinite value" if batch[*invalid[0]].isinf() else f"NaN; {advice}"
                raise GonError(
                    f"{self.subset(rows).format_location(invalid[0].tolist())} contains {problem}"
                )
        return self

    def check_color_preserved(self) -> None:
        """Raise if a color image has been converted to grayscale."""
        if isinstance(self.values, ImageCollection) and self.values.desaturated:
            raise GonError(f"{self.source} is in color, which a grayscale model cannot reproduce")

    def has_gaps(self) -> bool:
        is_uint8 = self.take_raw(slice(1)).dtype == torch.uint8
        return not is_uint8 and any(batch.sum().isnan() for batch in self.iter_batches("Checking"))

    def format_location(self, index: Sequence[int]) -> str:
        """Format an (example, channel, *position) index for a message."""
        example, channel, *position = index
        location = f"position {', '.join(map(str, position))}"
        if (table := self.source_format.table) and not self.size:
            location = f"column {table.columns[position[0]]}"
        elif self.channels > 1:
            location = f"channel {channel}, {location}"
        return f"{self.source}: example {self.subset([example]).names[0]}, at {location},"

    def get_size_runs(self) -> list[tuple[tuple[int, ...], int]]:
        """The run-length encoding of the sizes that `take` returns, as (size, count)."""
        if not isinstance(self.values, ImageCollection):
            return [(self._get_target_size(tuple(self.values.shape[2:])), len(self))]
        sizes = (self._get_target_size(self.values.pages[row].size) for row in self.rows)
        return [(size, len(list(run))) for size, run in itertools.groupby(sizes)]

    def _get_target_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        if self.size and self.only_shrink:
            return tuple(map(min, get_framed_size(size, self.size, self.framing), self.size))
        return self.size or size

    def _transform(self, batch: Tensor, rows: np.ndarray) -> Tensor:
        if self.missing is not None and self.source_format.bits in (None, 32):
            batch = to_float(batch).masked_fill(batch == self.missing, math.nan)
        if self.mask:
            batch = to_float(batch).where(self.mask(rows).to(batch.device), math.nan)
        size = tuple(batch.shape[2:])
        if self.size is None or size == self.size:
            return batch
        batch = crop_or_pad(
            to_float(batch), get_framed_size(size, self.size, self.framing), fill=1.0
        )
        return resample_with_gaps(batch, self._get_target_size(size))


def concatenate_batches(batches: Iterable[Tensor], count: int) -> Tensor:
    """`torch.cat` of `count` signals in total, without holding them twice."""
    result, start = torch.empty(0), 0
    for batch in batches:
        if len(batch) == count:
            return batch
        result = result if start else batch.new_empty(count, *batch.shape[1:])
        result[start : start + len(batch)] = batch
        start += len(batch)
    return result


def to_float(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        return values / 255
    return values if values.dtype == torch.float64 else values.float()
