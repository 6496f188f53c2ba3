"""Writing signals in the format that a path's suffix selects."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import tifffile
from PIL import Image, PngImagePlugin
from torch import Tensor

from gon.data import SignalDataset
from gon.data.arrays import SPATIAL_AXES, restore_layout
from gon.data.dataset import concatenate_batches
from gon.model import BaseGON
from gon.outputs import previews, tables
from gon.storage import latents
from gon.utils.errors import GonError, format_shape
from gon.utils.files import GRID_MARKER, TABLE_FILES, open_atomic

FRAME_MILLISECONDS = 60


def save_signals(
    path: Path,
    batches: Iterable[Tensor],
    config: previews.Config,
    zoom: bool = True,
    inputs: SignalDataset | None = None,
    columns: int | None = None,
    exact: bool = False,
) -> None:
    """Write (n, C, *size) `batches`. With `exact`, a .png is one signal instead of a preview."""
    suffix, layout = _check_format(path, config), inputs.source_format.layout if inputs else None
    has_pixels = config.bounded and (config.low, config.high) == (0, 1)
    bits = inputs.bits if inputs else config.conventions.bits or (8 if has_pixels else None)
    signals = (signal for batch in batches for signal in batch.detach().cpu())
    if suffix in TABLE_FILES:
        tables.save_signal_rows(path, batches, config.conventions, inputs)
    elif suffix == ".npy":
        batches = batches if inputs else list(batches)
        save_array(path, batches, len(inputs) if inputs else sum(map(len, batches)), layout)
    elif suffix == ".tif":
        _save_tiff(path, signals)
    elif suffix == ".png" and exact:
        save_exact(path, next(signals), config, bits)
    elif suffix:
        stack = previews.stack_padded(list(signals))
        # A GIF plays volumes along their first axis, and other signals one after another.
        frames = stack.split(1, 2 if stack.ndim == 5 else 0) if suffix == ".gif" else [stack]
        options: Any = {"columns": columns, "zoom": zoom, "fixed_axes": suffix == ".gif"}
        save_preview(path, *(previews.make_image_grid(x, config, **options) for x in frames))
    else:
        names, suffix = inputs.names if inputs else None, choose_suffix(config.shape, bits)
        for index, signal in enumerate(signals):
            name = format_numbered_stem(index, names[index] if names else None) + suffix
            save_exact(path / name, signal, config, bits, layout)


def check_capacity(path: Path, model: BaseGON, count: int, sizes: Iterable[Any]) -> None:
    """Raise, before any work, if `path` cannot hold `count` results of `sizes`."""
    suffix, sizes = _check_format(path, model.config), set(sizes)
    if suffix == ".npy" and len(sizes) > 1:
        raise GonError(f"--out {path} cannot hold several sizes; use a directory, or --size H W")
    for size in sizes:
        model.get_output_size(count if suffix else 1, size)  # a directory is written in batches
        if suffix in (".png", ".gif"):
            previews.check_drawable(count, size)


def save_encoded(path: Path, arrays: dict[str, np.ndarray], model: BaseGON) -> None:
    """Write the result of `gon.jobs.encode_set` as an .npz file or a table."""
    if path.suffix.lower() not in TABLE_FILES:
        return latents.save_latents(path, arrays, model)
    texts = {name: arrays[f"{name}s"] for name in ("name", "label") if f"{name}s" in arrays}
    sizes = arrays.get("sizes", arrays["latents"][:, :0]).astype(np.float32)
    values = np.column_stack([arrays["errors"], sizes, arrays["latents"]])
    names = latents.get_column_names(model, sizes.shape[1], arrays["latents"].shape[1])
    tables.save_table(path, [*texts, "error", *names], tables.format_rows(texts.values(), values))


def save_array(
    path: Path, batches: Iterable[Tensor], count: int, layout: str | None = None
) -> None:
    signals = concatenate_batches((batch.detach().cpu() for batch in batches), count)
    with open_atomic(path) as file:
        np.save(file, restore_layout(signals, layout).numpy())


def save_exact(
    path: Path, signal: Tensor, config: previews.Config, bits: int | None, layout: str | None = None
) -> None:
    """Write one (C, *size) signal at its size. A .png of other data is scaled to its range."""
    if path.suffix.lower() == ".npy":
        layout = (layout or f"C{SPATIAL_AXES[signal.ndim - 1]}").replace("N", "")
        save_array(path, [signal[None]], 1, layout)
    elif path.suffix.lower() == ".tif":
        _save_tiff(path, [signal])
    elif bits and choose_suffix(signal.shape, bits) == ".png":
        import imagecodecs  # Pillow cannot write 16-bit color

        levels = ((2**bits - 1) * signal.cpu().nan_to_num(0.5).clamp(0, 1)).round()
        pixels = levels.permute(1, 2, 0).squeeze(2).numpy().astype(f"uint{bits}", order="C")
        with open_atomic(path) as file:
            file.write(imagecodecs.png_encode(pixels))
    else:
        with open_atomic(path) as file:
            previews.make_image_grid(signal[None], config, zoom=False).save(file, "PNG")


def save_preview(path: Path, *frames: Image.Image) -> None:
    """Write a PNG or a looping GIF, marked as a preview, which needs no --force to replace."""
    options: dict[str, Any] = {"format": "PNG", "pnginfo": PngImagePlugin.PngInfo()}
    options["pnginfo"].add_text("comment", GRID_MARKER)
    if path.suffix.lower() == ".gif":
        options = {"format": "GIF", "comment": GRID_MARKER, "duration": FRAME_MILLISECONDS}
        options |= {"loop": 0, "save_all": True, "append_images": frames[1:]}
    with open_atomic(path) as file:
        frames[0].save(file, **options)


def format_numbered_stem(index: int, name: str | None) -> str:
    """A file stem that is valid on every system, whatever a table's id `name` contains."""
    file, _, page = (name or "").partition("#")
    stem = "-".join(filter(None, [f"{index:05}", PureWindowsPath(file).stem, page]))
    return re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", stem)[:66]


def choose_suffix(shape: tuple[int, ...], bits: int | None) -> str:
    """The format that holds one signal of `shape` at its input's precision."""
    if len(shape) == 3 and shape[0] in (1, 3) and bits in (8, 16):
        return ".png"
    return ".tif" if (shape[0], len(shape), bits) == (1, 3, 32) else ".npy"


def _check_format(path: Path, config: previews.Config) -> str:
    suffix, shape = path.suffix.lower(), config.shape
    axis_count = 1 if suffix in TABLE_FILES else 2
    if suffix in (*TABLE_FILES, ".tif") and (shape[0], len(shape) - 1) != (1, axis_count):
        expected = f"{axis_count}-D signals of one channel"
        raise GonError(f"--out {path} can hold only {expected}, not {format_shape(shape)}")
    return suffix


def _save_tiff(path: Path, signals: Iterable[Tensor]) -> None:
    with open_atomic(path) as file, tifffile.TiffWriter(file) as writer:
        for signal in signals:
            writer.write(signal[0].float().cpu().numpy(), metadata=None)
