"""Splitting full-size signals into tiles of one size, on which a native model trains."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gon.data.cache import drop_equal_channels, stack_on_disk
from gon.data.dataset import SignalDataset
from gon.data.framing import pad_replicate
from gon.utils.messages import track_progress

TILE_AND_CELL_LENGTHS = {1: (8192, 64), 2: (128, 8), 3: (32, 4)}  # by number of axes
MAX_VALUES = 2**30  # above this, each signal contributes a random subset of its tiles


def choose_tile_size(signals: SignalDataset, whole: bool = False) -> tuple[int, ...]:
    """With `whole`, a small signal is padded to one tile, as it will be when encoded."""
    tile, cell = TILE_AND_CELL_LENGTHS[len(signals.sizes[0])]
    cell = min(cell, 16) if whole else cell
    medians = map(statistics.median_low, zip(*signals.sizes))
    cell_counts = (math.ceil(length / cell) if whole else length // cell for length in medians)
    return tuple(min(tile, cell * max(2, count)) for count in cell_counts)


def list_tile_slices(size: Sequence[int], tile_size: Sequence[int]) -> list[tuple[slice, ...]]:
    """The fewest tiles, possibly overlapping, that cover a signal of at least `tile_size`."""
    slices = (
        [slice(i, i + tile) for i in np.linspace(0, length - tile, -(-length // tile), dtype=int)]
        for length, tile in zip(size, tile_size)
    )
    return list(itertools.product(*slices))


def split_into_tiles(
    signals: SignalDataset, size: tuple[int, ...], to_grayscale: bool = False
) -> tuple[SignalDataset, np.ndarray]:
    """Return the tiles and their source rows. `to_grayscale` merges an image's equal channels."""
    max_count = max(1, MAX_VALUES // (len(signals) * signals.channels * math.prod(size)))
    generator, rows, names = np.random.RandomState(0), list[int](), list[str]()

    def iter_tiles() -> Iterator[np.ndarray]:
        for index, name in enumerate(track_progress(signals.names, "Tiling")):
            signal = pad_replicate(signals.take_raw([index]), size)[0].cpu().numpy()
            windows = list_tile_slices(signal.shape[1:], size)
            for choice in np.sort(generator.permutation(len(windows))[:max_count]):
                rows.append(signals.rows[index])
                names.append(f"{name} at {', '.join(str(axis.start) for axis in windows[choice])}")
                yield signal[:, *windows[choice]]

    values, source_format = stack_on_disk(iter_tiles()), signals.source_format
    values = drop_equal_channels(values) if to_grayscale and source_format.bits else values
    labels = None if signals.row_labels is None else signals.row_labels[rows]
    source_format = replace(source_format, layout=None, table=None)
    tiles = SignalDataset(values, signals.source, names, labels, signals.label_names, source_format)
    return tiles, np.array(rows)
