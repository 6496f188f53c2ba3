"""Reading arrays, and inferring the layout of their axes."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gon.data.dataset import SignalDataset, SourceFormat
from gon.data.labels import is_one_hot
from gon.utils.errors import GonError, format_option, format_shape
from gon.utils.files import translate_read_errors

SUFFIXES = (".npy", ".npz")
SPATIAL_AXES = {1: "L", 2: "HW", 3: "DHW"}
MAX_NPZ_BYTES = 2**33
MAX_INFERRED_CHANNELS = 4

Shape = tuple[int, ...]


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        is_half = values.is_floating_point() and values.itemsize < 4
        return (values.float() if is_half else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        floats = values.astype(np.result_type(values.dtype, np.float32))
        return np.ma.filled(floats / 255 if values.dtype == np.uint8 else floats, np.nan)
    return values if isinstance(values, np.memmap) else np.asarray(values)


def load_array(path: Path, key: str | None = None) -> tuple[np.ndarray, np.ndarray | None]:
    """Memory-map an .npy file, or load one array of an .npz file and its labels."""
    with translate_read_errors(path, "an array of numbers"):
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, "r"), None
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if arrays.zip and sum(item.file_size for item in arrays.zip.filelist) > MAX_NPZ_BYTES:
                raise GonError("it unpacks past the limit of 8 GiB; an .npy file has no limit")
            candidates = [(name, arrays[name]) for name in arrays if name == key or not key]
            if len(candidates) > 1:
                candidates = [(name, x) for name, x in candidates if not _is_label_array(x)]
            if len(candidates) != 1:
                raise GonError(f"save one array alone, or choose with --key: {', '.join(arrays)}")
            name, values = candidates[0]
            paired_keys = re.sub("^[xX]", "y", name), name.replace("images", "labels")
            for label_key in (*paired_keys, "labels", "label", "y", "targets"):
                labels = arrays[label_key] if label_key in arrays and label_key != name else values
                if labels.shape[:1] == values.shape[:1] and labels.shape != values.shape:
                    return values, labels
            return values, None


def _is_label_array(values: np.ndarray) -> bool:
    return values.ndim < 2 or values.size == len(values) or is_one_hot(values)


def read_array(values: Any, source: str, layout: str | None, shape: Shape | None) -> SignalDataset:
    """`shape` is the model's, if there is one. A tensor then stays on its device."""
    if shape and isinstance(values, Tensor) and not values.is_complex():
        values = values.detach()
    elif (values := to_numpy(values)).dtype.kind not in "buif":
        raise GonError(f"{source} contains {values.dtype}, not real numbers")
    elif not values.size or not values.ndim:
        raise GonError(f"{source} is empty")
    layout = (layout or _infer_layout(tuple(values.shape), source, shape)).upper()
    values = to_channels_first(values, source, layout, shape)
    return SignalDataset(values, source, source_format=SourceFormat(layout))


def to_channels_first(values: Any, source: str, layout: str | None, shape: Shape | None) -> Any:
    """A view of an array or a tensor as (N, C, *size)."""
    layout = layout or _infer_layout(tuple(values.shape), source, shape)
    order = _get_axis_order(layout)
    if not (len(set(layout)) == len(layout) == values.ndim and 3 <= len(order) <= 5):
        raise GonError(
            f"{format_option('layout')} {layout} does not fit {source} of shape "
            f"{format_shape(values.shape)}: name each axis once, 1 to 3 of them other than N and C"
        )
    values = values[..., *[None] * (len(order) - len(layout))]
    values = values.permute(order) if isinstance(values, Tensor) else values.transpose(order)
    if shape and (values.ndim != len(shape) + 1 or values.shape[1] != shape[0]):
        raise GonError(
            f"{source} has {values.shape[1]} channels of {format_shape(values.shape[2:])}, but the "
            f"model takes {shape[0]} channels of {format_shape(shape[1:])}; see --layout"
        )
    return values


def restore_layout(signals: Tensor, layout: str | None) -> Tensor:
    """The inverse of `to_channels_first`."""
    if layout is None:
        return signals
    values = signals.permute(torch.tensor(_get_axis_order(layout)).argsort().tolist())
    return values.reshape(values.shape[: len(layout)])


def _get_axis_order(layout: str) -> list[int]:
    letters = layout + "".join(letter for letter in "NC" if letter not in layout)
    spatial = [axis for axis, letter in enumerate(letters) if letter not in "NC"]
    return [letters.index("N"), letters.index("C"), *spatial]


def _infer_layout(sizes: Shape, source: str, shape: Shape | None) -> str:
    layouts = _list_model_layouts(sizes, shape) if shape else _list_layouts(sizes)
    if len(layouts) == 1:
        return layouts[0]
    subject = f"{source} of shape {format_shape(sizes)}"
    if layouts:
        raise GonError(f"{subject} is ambiguous; pass --layout {' or '.join(layouts)}")
    axis_count = len(shape) - 1 if shape else "1 to 3"
    raise GonError(f"{subject} is not a batch of signals with {axis_count} axes; see --layout")


def _list_layouts(sizes: Shape) -> list[str]:
    if not (axes := SPATIAL_AXES.get(len(sizes) - 2)):
        return ["NL"] if len(sizes) == 2 else []
    channels = {f"NC{axes}": sizes[1], f"N{axes}C": sizes[-1]}
    plausible = [layout for layout, count in channels.items() if count <= MAX_INFERRED_CHANNELS]
    if len(sizes) == 3:  # an image has no axis this short beside a long one
        return plausible if len(plausible) == 1 and max(sizes[1:]) >= 8 else ["NHW"]
    gray_or_rgb = [layout for layout, count in channels.items() if count in (1, 3)]
    return gray_or_rgb or plausible or [*channels, *["NDHW"] * (len(sizes) == 4)]


def _list_model_layouts(sizes: Shape, shape: Shape) -> list[str]:
    axes, size = SPATIAL_AXES[len(shape) - 1], shape[1:]
    extra_count = len(sizes) - len(size)
    if extra_count == 1 and shape[0] == 1:
        if sizes == (*size, 1):
            return [f"{axes}C"]
        return [f"N{axes}", f"{axes}N"] if sizes[:-1] == size != sizes[1:] else [f"N{axes}"]
    if extra_count not in (1, 2):
        return [] if extra_count else [axes]
    batch, example = "N" * (extra_count - 1), sizes[extra_count - 1 :]
    channels = {f"{batch}C{axes}": example[0], f"{batch}{axes}C": example[-1]}
    matches = [layout for layout, count in channels.items() if count == shape[0]]
    # With no match, `to_channels_first` reports the channel count of the likelier layout.
    return matches[:1] if example == shape else matches or [min(channels, key=channels.__getitem__)]
