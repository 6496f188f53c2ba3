"""The entry point for every kind of input, in training and in inference."""

import difflib
import math
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from gon.config import Conventions, Reading
from gon.data import arrays, cache, datasets, directories, tables
from gon.data.dataset import SignalDataset, SourceFormat
from gon.data.framing import get_framed_size
from gon.data.image_collection import BACKGROUNDS, ImageCollection, choose_background, list_pages
from gon.data.named import NAMES, read_named
from gon.utils.errors import GonError, format_shape
from gon.utils.messages import log_message

MAX_UNRESIZED_LENGTH, MAX_RESIZED_LENGTH = 256, 128


@dataclass(frozen=True)
class Frame:
    """The model or the size that signals are read for.

    With `own_size`, or with a model's `shape` alone, each keeps its size. Otherwise they are for
    training, and are resampled to `size`, or to a size that suits them.
    """

    shape: tuple[int, ...] | None = None
    size: tuple[int, ...] | None = None
    conventions: Conventions = Conventions(reader_version=2)
    own_size: bool = False
    masked: bool = False  # the caller checks the values, after it applies a mask

    @property
    def is_for_training(self) -> bool:
        return not self.own_size and bool(self.size or not self.shape)


def read(
    source: Any, reading: Reading = Reading(), frame: Frame = Frame(), split: str = "test"
) -> SignalDataset:
    """Read any input as a dataset of signals, which may be larger than memory.

    Args:
        source: A dataset's name, a directory, an array file, a table, image files, PIL images,
            an array, a tensor or a torch Dataset.
        reading: A `gon.config.Reading`, with options such as an array's layout.
        frame: A `gon.data.Frame`, with the size or the model to read the signals for.
        split: "train" or "test", for a named dataset or a directory that has both; "all" reads
            a whole directory. A name that ends in :train or :test overrides it.

    Returns:
        A dataset with `shape`, `names` and `labels`. `take(rows)` gives (N, C, *size) in float32.

    Example:
        >>> digits = gon.data.read("mnist-sample:train")
        >>> len(digits), digits.take(slice(8)).shape
        (6000, torch.Size([8, 1, 28, 28]))
    """
    if isinstance(source, SignalDataset):
        _check_model_shape(source, frame.shape)
        return _apply_frame(source, frame) if frame.size or frame.shape else source
    source = [source] if isinstance(source, str | Path | Image.Image) else source
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, str | Path):
        signals, labels = _read_paths(source, reading, frame, split)
    elif isinstance(source, Dataset | list | tuple):
        signals, labels = _read_items(source, reading, frame)
    else:
        values = arrays.to_numpy(source) if frame.is_for_training else source
        signals, labels = arrays.read_array(values, "the array", reading.layout, frame.shape), None
    if labels is not None and len(labels) == len(signals):
        signals = signals.with_labels(labels)
    if frame.shape and frame.shape[0] == 3 and signals.channels == 1 and signals.bits:
        shape: Any = (len(signals), 3, *signals.shape[1:])  # grayscale images for an RGB model
        signals = replace(signals, values=np.broadcast_to(np.asarray(signals.values), shape))
    _check_model_shape(signals, frame.shape)
    missing = frame.conventions.missing if reading.missing is None else reading.missing
    has_declared_gaps = reading.gaps or frame.conventions.gaps or missing is not None
    # An empty cell, a float image's NaN and a masked value can only be gaps.
    has_marked_gaps = signals.source_format.table or signals.bits or np.ma.isMaskedArray(first)
    signals = replace(signals, missing=missing)
    if not frame.masked:
        signals.check(gaps=has_declared_gaps or bool(has_marked_gaps))
    return _apply_frame(signals, frame)


def _check_model_shape(signals: SignalDataset, shape: tuple[int, ...] | None) -> None:
    if shape and (signals.channels, len(signals.sizes[0])) != (shape[0], len(shape) - 1):
        actual, expected = format_shape((signals.channels, *signals.sizes[0])), format_shape(shape)
        raise GonError(f"{signals.source} has shape {actual}, but the model takes {expected}")


def _apply_frame(signals: SignalDataset, frame: Frame) -> SignalDataset:
    framing, target = frame.conventions.framing, frame.shape[1:] if frame.shape else frame.size
    is_exempt = frame.conventions.frames_only_files and not signals.source_format.bits
    if signals.framing != framing and not is_exempt:
        signals = replace(signals, framing=framing)
        if framing == "crop" and (target := target and signals.resize(target).size):
            areas = ((math.prod(get_framed_size(s, target, "crop")), s) for s in signals.sizes)
            if loss := max(1 - area / math.prod(size) for area, size in areas):
                log_message(f"Cropping cuts {loss:.0%} of an example of {signals.source}")
    return signals.resize(frame.size) if frame.size else signals


def _read_paths(
    sources: Any, reading: Reading, frame: Frame, split: str
) -> tuple[SignalDataset, Any]:
    name, _, named_split = str(sources[0]).partition(":")
    if len(sources) == 1 and isinstance(sources[0], str) and name in NAMES:
        if named_split not in ("", "train", "test"):
            raise GonError(f"{sources[0]}: the splits are {name}:train and {name}:test")
        split = named_split or ("test" if split == "all" else split)
        return read_named(name, split, reading.data_root), None
    paths = [Path(source).expanduser() for source in sources]
    for path in paths:
        if not path.exists():
            close = difflib.get_close_matches(str(path).lower(), NAMES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(NAMES)}"
            raise GonError(f"{path} is not a file, a directory or a named dataset; {hint}")
        if not (path.is_dir() or path.suffix.lower() in (*arrays.SUFFIXES, *tables.SUFFIXES)):
            directories.check_supported(path)
        elif len(paths) > 1:
            raise GonError(f"{path}: only image files can be passed several at a time")
    if path.is_dir():
        return _read_directory(path, reading, frame, split)
    if path.suffix.lower() in tables.SUFFIXES:
        return _read_table(path, reading, frame)
    if path.suffix.lower() in arrays.SUFFIXES:
        values, labels = arrays.load_array(path, reading.key)
        return arrays.read_array(values, str(path), reading.layout, frame.shape), labels
    title = str(paths[0]) + " and the other files" * (len(paths) > 1)
    images = _open_images([(str(path), path) for path in paths], title, reading, frame)
    return _decode_for_training(images, frame), None


def _read_table(path: Path, reading: Reading, frame: Frame) -> tuple[SignalDataset, Any]:
    if frame.shape and len(frame.shape) > 2:
        expected = "an image" if len(frame.shape) == 3 else "a volume"
        raise GonError(f"{path} is text, not {expected}, which the model takes")
    length = frame.shape[-1] if frame.shape and not (frame.own_size or frame.size) else None
    table, values, names, labels = tables.read_table(path, reading, frame.conventions, length)
    source_format = SourceFormat("NL", table=table)
    return SignalDataset(values[:, None], str(path), names, source_format=source_format), labels


def _read_directory(
    directory: Path, reading: Reading, frame: Frame, split: str
) -> tuple[SignalDataset, Any]:
    legacy = frame.conventions.reader_version < 2 and not frame.shape
    directory = directory if legacy else directories.select_split(directory, split)
    files = directories.list_image_files(directory, legacy)
    sources = [(file.relative_to(directory).as_posix(), file) for file in files]
    load = partial(_open_images, sources, str(directory), reading, frame, skip_grids=True)
    settings = frame, reading.skip_broken, reading.missing
    is_cached = frame.is_for_training
    images = cache.read_cached(directory, files, settings, load) if is_cached else load()
    return images, directories.get_directory_labels(images.names)


def _read_items(dataset: Any, reading: Reading, frame: Frame) -> tuple[SignalDataset, Any]:
    (values, labels), name = datasets.load_items(dataset, reading.key), datasets.SOURCE
    if isinstance(values, list):
        signals = _decode_for_training(_open_images(values, name, reading, frame), frame)
    else:
        signals = arrays.read_array(values, name, reading.layout, frame.shape)

    def redraw(rows: np.ndarray) -> Tensor:
        seeds = [int(torch.randint(2**31, ())) for _ in rows]
        items = list(map(partial(datasets.load_signal, dataset, reading.key), rows.tolist(), seeds))
        if (background := signals.source_format.background) is None:
            stacked = np.stack(list(map(arrays.to_numpy, items)))
            layout = signals.source_format.layout
            batch = replace(arrays.read_array(stacked, name, layout, None), missing=reading.missing)
            return _apply_frame(batch, frame).take()
        pages = list_pages([("", image.copy) for image in items])
        channels = frame.shape[0] if frame.shape else signals.channels
        batch = SignalDataset(ImageCollection(pages, channels, background), name)
        return replace(batch, framing=frame.conventions.framing).resize(signals.shape[1:]).take()

    is_random = frame.size or not frame.shape
    is_random = is_random and datasets.has_random_transforms(dataset, reading.key)
    return replace(signals, redraw=redraw if is_random else None), labels


def _open_images(
    sources: list, title: str, reading: Reading, frame: Frame, skip_grids: bool = False
) -> SignalDataset:
    if not (pages := list_pages(sources, reading.skip_broken, skip_grids)):
        raise GonError(f"{title} contains no images but preview grids that gon wrote")
    kinds = {
        (page.bits == 32, page.channels not in (1, 3) and page.channels): page for page in pages
    }
    if len(kinds) > 1:
        examples = " and ".join(page.name for page in kinds.values())
        raise GonError(f"{examples} differ in sample format or band count; keep them apart")
    channels, background = max(page.channels for page in pages), frame.conventions.background
    if frame.shape and not frame.is_for_training:  # the model alone decides how a file is read
        channels = frame.shape[0] if {channels, frame.shape[0]} <= {1, 3} else channels
        background = 1.0 if background is None else background
    background = choose_background(pages, BACKGROUNDS if background is None else [background])
    source_format = SourceFormat(bits=max(page.bits for page in pages), background=background)
    values, names = ImageCollection(pages, channels, background), [page.name for page in pages]
    signals = SignalDataset(
        values, title, names, source_format=source_format, missing=reading.missing
    )
    if not frame.is_for_training:
        return signals
    size = frame.size or _choose_training_size([page.size for page in pages])
    return _apply_frame(signals, replace(frame, size=size))


def _decode_for_training(images: SignalDataset, frame: Frame) -> SignalDataset:
    if not frame.is_for_training:
        return images
    values = cache.drop_equal_channels(cache.stack_on_disk(cache.iter_decoded(images)))
    return replace(images, values=values, size=None)


def _choose_training_size(sizes: list[tuple[int, int]]) -> tuple[int, ...]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_UNRESIZED_LENGTH:
        return sizes[0]
    aspect = statistics.median(height / width for height, width in sizes)
    longest = min(MAX_RESIZED_LENGTH, statistics.median_high(map(max, sizes)))
    return tuple(max(8, 8 * round(longest * min(1, ratio) / 8)) for ratio in (aspect, 1 / aspect))
