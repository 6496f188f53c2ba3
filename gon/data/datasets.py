"""Reading the items of a torch Dataset or a list."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

from gon.data.arrays import to_numpy
from gon.data.cache import stack_on_disk
from gon.utils.devices import fork_seeded_rng
from gon.utils.errors import GonError, format_shape
from gon.utils.messages import log_message, track_progress

SIGNAL_KEYS = ("image", "img", "pixel_values", "signal", "input", "x", "data")
LABEL_KEYS = ("label", "labels", "class", "target", "y")
PROBE_COUNT = 64  # items that are loaded twice to detect random transforms
SOURCE = "the Dataset"


def load_items(dataset: Any, key: str | None) -> tuple[np.ndarray | list, Any]:
    """Return the stacked arrays, or a (name, loader) pair for each PIL image; and the labels."""
    is_indexed, labels = _is_map_style(dataset), []

    def iter_signals() -> Iterator[Any]:
        for item in track_progress(range(len(dataset)) if is_indexed else dataset, "Reading"):
            signal, label = _split_item(_get_item(dataset, item, item) if is_indexed else item, key)
            labels.append(label)
            yield signal

    first = next(signals := iter_signals(), np.empty(0))
    signals, loaders = itertools.chain([first], signals), []
    if not isinstance(first, Image.Image):
        return stack_on_disk(_iter_arrays(signals)), _stack_labels(labels)
    for index, image in enumerate(signals):
        if not isinstance(image, Image.Image):
            raise GonError(f"item {index} of {SOURCE} is not a PIL image, but the first is")
        reload = partial(load_signal, dataset, key, index, index)  # so that memory stays bounded
        loaders.append((str(index), reload if is_indexed else partial(lambda x: x, image)))
    return loaders, _stack_labels(labels)


def load_signal(dataset: Any, key: str | None, index: int, seed: int) -> Any:
    return _split_item(_get_item(dataset, index, seed), key)[0]


def has_random_transforms(dataset: Any, key: str | None) -> bool:
    def is_random(probe: int) -> bool:
        index = probe * (len(dataset) - 1) // (PROBE_COUNT - 1)
        first, second = (load_signal(dataset, key, index, x) for x in (index, len(dataset) + probe))
        return not np.array_equal(to_numpy(first), to_numpy(second), equal_nan=True)

    return _is_map_style(dataset) and any(map(is_random, range(PROBE_COUNT)))


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset | list | tuple)


def _get_item(dataset: Any, index: int, seed: int) -> Any:
    """`dataset[index]`, with the three global generators seeded and then restored."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with fork_seeded_rng(seed):
            return dataset[index]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _split_item(item: Any, key: str | None) -> tuple[Any, Any]:
    """Return an item's signal, and its label or None."""
    if isinstance(item, Mapping):
        arrays = [name for name in item if _is_signal(item[name]) and name not in LABEL_KEYS]
        keys = [key] if key else [name for name in arrays if name in SIGNAL_KEYS] or arrays
        if len(keys) != 1 or keys[0] not in item:
            names = ", ".join(map(str, item))
            raise GonError(f"pass key= to select the signal in {SOURCE}'s items: {names}")
        labels = (item[name] for name in LABEL_KEYS if name in item and name != keys[0])
        return item[keys[0]], next(labels, None)
    is_matrix = isinstance(item, list) and all(isinstance(row, list) for row in item)
    if isinstance(item, tuple | list) and item and _is_signal(item[0]) and not is_matrix:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _is_signal(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) > 1 and not isinstance(value[0], str)
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 0


def _iter_arrays(signals: Iterable[Any]) -> Iterator[np.ndarray]:
    expected = None
    for index, signal in enumerate(signals):
        array = np.array(signal, float) if isinstance(signal, list | tuple) else to_numpy(signal)
        if array.dtype.hasobject or not array.size:
            raise GonError(f"{SOURCE} must yield tensors, arrays or PIL images")
        actual = f"{array.dtype} of shape {format_shape(array.shape)}"
        if actual != (expected := expected or actual):
            raise GonError(f"item {index} of {SOURCE} is {actual}, but the first is {expected}")
        yield array


def _stack_labels(labels: list[Any]) -> Any:
    first = next((label for label in labels if label is not None), None)
    if first is None:
        return None
    if not (isinstance(first, Image.Image | Mapping) or np.ndim(first) > 1):
        arrays = [to_numpy("" if label is None else label).squeeze() for label in labels]
        if len({array.shape for array in arrays}) == 1:
            return np.stack(arrays)
    log_message(f"Ignoring the second element of {SOURCE}'s items: it is not one label")
    return None
