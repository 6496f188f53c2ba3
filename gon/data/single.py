"""Reading one signal: an image, a video or an array."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from gon.config import Reading
from gon.data import arrays
from gon.data.cache import drop_equal_channels
from gon.data.dataset import SignalDataset
from gon.data.reader import Frame, read
from gon.utils import errors
from gon.utils.coordinates import resample
from gon.utils.errors import GonError, check_example, format_shape
from gon.utils.files import translate_read_errors

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".gif")


def read_one(
    source: Any, layout: str | None = None, size: int | tuple[int, ...] | None = None
) -> SignalDataset:
    """Read one image, video or array as a dataset of one signal, resampled to any `size`.

    `layout` names an array's axes, such as HWC, where its shape is ambiguous.

    Example:
        >>> gon.data.read_one(torch.rand(20, 30, 3)).shape
        (3, 20, 30)
    """
    if isinstance(source, SignalDataset):
        return source
    size = (size,) if isinstance(size, int) else size
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    if path is None or path.suffix.lower() in arrays.SUFFIXES:
        values = arrays.to_numpy(source) if path is None else arrays.load_array(path)[0]
        name = str(path or "the array")
        signals = arrays.read_array(values, name, layout or _infer_layout(values.shape, name), None)
    elif path.suffix.lower() in VIDEO_SUFFIXES:
        signals = _read_video(path, size)
    else:
        signals = read(path, Reading(layout=layout), Frame(own_size=True))
    check_example((len(signals), *signals.shape), signals.source, errors.MAX_SIGNAL_VALUES)
    if signals.source_format.bits:  # the pages of a stack are one volume
        values = drop_equal_channels(signals.take_raw().numpy())
        values = values if len(values) == 1 else values.swapaxes(0, 1)[None]
        signals = SignalDataset(values, signals.source, source_format=signals.source_format)
    if len(signals) > 1:
        raise GonError(f"{signals.source} contains {len(signals):,} signals; expected one")
    return (signals.resize(size) if size else signals).check(False, "fill the missing values first")


def _infer_layout(sizes: tuple[int, ...], name: str) -> str:
    first, last = (len(sizes) > 1 and sizes[i] <= arrays.MAX_INFERRED_CHANNELS for i in (0, -1))
    axes = arrays.SPATIAL_AXES.get(len(sizes) - (first or last))
    if (first and last) or not axes:
        shape = format_shape(sizes)
        raise GonError(f"{name} of shape {shape} is ambiguous; pass --layout, such as CHW or DHWC")
    return "C" * first + axes + "C" * last


def _read_video(path: Path, size: tuple[int, ...] | None) -> SignalDataset:
    with errors.require_extra("video"):
        import av

    frames = []
    with translate_read_errors(path, "a video"), av.open(path.absolute()) as container:
        for frame in container.decode(video=0):
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            pixels = pixels.transpose(2, 0, 1)
            if size:  # frame by frame, to bound memory
                resized = resample(torch.from_numpy(pixels.astype("f"))[None], (size * 2)[-2:])
                pixels = resized[0].round().clamp(0, 255).byte().numpy()
            frames.append(pixels)
            check_example((len(frames), *pixels.shape), str(path))
        video = np.stack(frames, 1)
    return SignalDataset((video[:, 0] if len(frames) == 1 else video)[None], str(path))
