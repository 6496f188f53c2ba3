"""Lossy compression: from signals to the bytes of .gon files, and back to tensors or files."""

import hashlib
import itertools
import math
import re
import shutil
import tempfile
import unicodedata
import zlib
from collections.abc import Buffer, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gon.applications.codec import container, decoder, entropy
from gon.config import Reading
from gon.data import Frame, SignalDataset, images, read
from gon.data.dataset import BATCH_VALUES, to_float
from gon.data.image_collection import ImageCollection
from gon.evaluation.metrics import compute_psnr
from gon.model import BaseGON
from gon.outputs import writing
from gon.storage.migrations import compute_digest
from gon.utils.errors import GonError, check_output, format_option, prefix_errors
from gon.utils.messages import track_progress

MAX_VALUES_PER_BYTE = 2**19  # even the likeliest coefficient costs 1/58,000 of a bit
MAX_NAME_BYTES, MAX_PATH_DEPTH = 200, 32
IMAGE_SUFFIX = re.compile(rf"(?i)({'|'.join(map(re.escape, images.SUFFIXES))})(?=(#\d+)?$)")
WINDOWS_DEVICES = r"(con|conin\$|conout\$|prn|aux|nul|com\d|lpt\d) *(\.|$)"
INVALID_IN_NAME = re.compile(rf'(?i)[\x00-\x1f\x7f<>:"|?*]|^(?={WINDOWS_DEVICES})')


def compress_dataset(
    model: BaseGON, data: Any, reading: Reading = Reading()
) -> tuple[bytes, dict[str, Any]]:
    """One file for a dataset with its names; and its size and the errors of decompressing it."""
    model_id, signals, errors = compute_model_id(model), _read_signals(model, data, reading), []
    bits, ranges = signals.bits or 32, np.subtract(model.config.high, model.config.low)

    def measure_errors(batch: Tensor, latents: Tensor) -> None:
        outputs, max_level = model.render(latents, batch.shape[2:]), 2**bits - 1
        if bits < 32 and batch.ndim == 4:  # as an image file will hold them
            outputs.clamp_(0, 1).mul_(max_level).round_().div_(max_level)
        for output, target in zip(outputs.unbind(1), batch.unbind(1)):  # by channel, to save memory
            output.sub_(to_float(target).to(output)).square_()
        errors.append(outputs.flatten(2).mean(2).cpu().double())

    (stream,) = _encode_streams(model, signals, 1, measure_errors)
    blob, mse = _pack_file(model_id, signals, stream, _get_names(signals)), torch.cat(errors)
    return blob, {
        "signals": len(signals),
        "bytes": len(blob),
        "bpp": 8 * len(blob) / signals.point_count,
        "ratio": signals.point_count * signals.channels * bits / 8 / len(blob),
        "psnr": float(compute_psnr((mse / torch.tensor(ranges) ** 2).mean(1)).mean()),
        "rmse": float(mse.mean().sqrt()),
    }


def compress_signals(model: BaseGON, data: Any, reading: Reading) -> list[bytes]:
    """A file for each signal, without its name."""
    model_id, signals = compute_model_id(model), _read_signals(model, data, reading)
    streams = _encode_streams(model, signals, len(signals), lambda *_: None)
    return [_pack_file(model_id, signals.subset([i]), data, []) for i, data in enumerate(streams)]


def decompress_signals(model: BaseGON, blobs: Any) -> list[Tensor]:
    model_id, files = compute_model_id(model), []
    for index, blob in enumerate([blobs] if isinstance(blobs, Buffer) else blobs):
        with prefix_errors(f"blob {index}"):
            if not isinstance(blob, Buffer):
                raise GonError(f"it is a {type(blob).__name__}, not the bytes of a file")
            files.append(parse_file(model, bytes(blob), model_id))
    point_count = sum(count * math.prod(size) for file in files for count, size in file.runs)
    check_output(point_count, model.config.shape[:1])
    groups = [files] if all(len(file) == 1 for file in files) else [[file] for file in files]
    with prefix_errors("a blob"):
        return [x for group in groups for batch in _iter_batches(model, group) for x in batch]


def decompress_to(model: BaseGON, data: bytes, out: Path) -> None:
    """Write one .npy file, or a directory with a file for each signal. A failure writes nothing."""
    contents = parse_file(model, data, compute_model_id(model))
    batches, (size, *other_sizes) = _iter_batches(model, [contents]), {s for _, s in contents.runs}
    shape, background = (model.config.shape[0], *size), model.config.conventions.background
    if out.suffix.lower() == ".npy":
        if other_sizes:
            raise GonError(f"--out {out} cannot hold signals of several sizes; write a directory")
        check_output(len(contents), shape)
        return writing.save_array(out, batches, len(contents), contents.layout)
    paths = choose_paths(contents.names, writing.choose_suffix(shape, contents.bits))
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", out.absolute().parent) as directory:
        for index, signal in enumerate(signal for batch in batches for signal in batch.cpu()):
            path, alpha = directory / paths[index], contents.alphas.get(index)
            if alpha and path.suffix == ".png":
                _save_with_alpha(path, signal, alpha, contents.bits, background)
            else:
                writing.save_exact(path, signal, model.config, contents.bits)
        out.mkdir(exist_ok=True)
        for path in [*Path(directory).iterdir()]:
            shutil.move(path, out)


def is_model_of(model: BaseGON, data: bytes) -> bool:
    return bool(model.config.quality) and data[container.MODEL_ID] == compute_model_id(model)


def compute_model_id(model: BaseGON) -> bytes:
    """A hash of all that determines what a file decodes to: the weights and the data's units."""
    if not isinstance(model.bottleneck, decoder.Rounded):
        raise GonError(f"this model is not a codec; train one with {format_option('quality')}")
    config, digest = model.config, compute_digest(model.decoder, model.bottleneck)
    scales = np.hstack([config.centre, config.spread, config.low, config.high, config.step_scale])
    return hashlib.sha256(digest + scales.astype("<f8").tobytes()).digest()[:4]


def parse_file(model: BaseGON, data: bytes, model_id: bytes) -> container.Contents:
    """Unpack a file, and check it against the model before any memory is allocated for it."""
    contents, (channels, *axes) = container.unpack(data), model.config.shape
    if data[container.MODEL_ID] != model_id:
        raise GonError(
            "another model compressed it, and only that one can decompress it. If it was "
            "trained further, its run directory keeps it as a model-*.safetensors file"
        )
    if any(len(size) != len(axes) for _, size in contents.runs):
        raise GonError(f"it is damaged: its signals do not have the model's {len(axes)} axes")
    value_count = sum(n * model.resolution.get_layout(size).dim for n, size in contents.runs)
    if value_count > MAX_VALUES_PER_BYTE * len(contents.stream) or len(contents.stream) % 4:
        raise GonError("it is damaged: its stream is too short for its sizes")
    if layout := contents.layout:
        required = "N" * (len(contents) > 1) + "C" * (channels > 1)
        if len({*layout, *required}) != len(layout) or len({*layout} - {*"NC"}) != len(axes):
            raise GonError(f"it is damaged: the layout {layout} does not match its signals")
    return contents


def iter_latents(model: BaseGON, files: list[container.Contents]) -> Iterator[np.ndarray]:
    """Decode one file, or several that hold one signal each."""
    grids = (model.resolution.get_layout(size).grid for file in files for size in file.iter_sizes())
    return entropy.decode_latents(model.bottleneck.rate, grids, [file.stream for file in files])  # type: ignore[arg-type]


def choose_paths(names: list[str], suffix: str) -> list[Path]:
    """Distinct relative paths that are valid on every system, and stay within their directory."""
    paths = []
    for name in names:
        parts = re.split(r"[/\\]", IMAGE_SUFFIX.sub("", name))[-MAX_PATH_DEPTH:]
        parts = [part.encode()[:MAX_NAME_BYTES].decode(errors="ignore") for part in parts]
        parts = [INVALID_IN_NAME.sub("_", part.rstrip(". ")) for part in parts if part.strip(". ")]
        paths.append(Path(("/".join(parts) or "_") + suffix))
    used = {_fold_case(parent) for path in paths for parent in path.parents}
    # A file whose name is unchanged has priority, as a.png has over a.jpg.
    for index in sorted(range(len(names)), key=lambda i: paths[i].as_posix() != names[i]):
        while _fold_case(paths[index]) in used:
            paths[index] = paths[index].with_stem(f"{paths[index].stem}~{index}")
        used.add(_fold_case(paths[index]))
    return paths


def _fold_case(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()


def _read_signals(model: BaseGON, data: Any, reading: Reading) -> SignalDataset:
    """Measured data may have any range. Pixels would be clamped, so their units are checked."""
    frame = Frame(model.config.shape, None, model.config.conventions, own_size=True)
    if model.config.bounded:
        return model.read(data, reading, split="all")
    return read(data, reading, frame, split="all")


def _encode_streams(model: BaseGON, signals: SignalDataset, count: int, on_batch: Callable) -> list:
    def encode_batch(rows: slice) -> np.ndarray:
        batch = signals.take_raw(rows)
        if batch.is_floating_point() and batch.sum().isnan() and batch.isnan().any():
            location = signals.subset(rows).format_location(batch.isnan().nonzero()[0].tolist())
            raise GonError(f"{location} has a gap, which a codec cannot store; run `gon inpaint`")
        signals.check_color_preserved()
        latents = model.encode_batch(batch)
        if not all(map(math.isfinite, latents.float().aminmax())):
            raise GonError(f"{signals.source} contains values that overflow float32 when encoded")
        on_batch(batch, latents)
        return latents.float().cpu().numpy()

    batches = map(encode_batch, track_progress([*signals.iter_slices()], "Compressing"))
    runs = signals.get_size_runs()
    grids = [model.resolution.get_layout(size).grid for size, count in runs for _ in range(count)]
    latents = itertools.chain.from_iterable(batches)
    return entropy.encode_latents(model.bottleneck.rate, grids, latents, count)  # type: ignore[arg-type]


def _iter_batches(model: BaseGON, files: list[container.Contents]) -> Iterator[Tensor]:
    latents, batches = iter_latents(model, files), []
    for size, run in itertools.groupby(size for file in files for size in file.iter_sizes()):
        batch_size = max(1, BATCH_VALUES // model.config.shape[0] // math.prod(size))
        batches += [(len(batch), size) for batch in itertools.batched(run, batch_size)]
    for count, size in track_progress(batches, "Decompressing"):
        batch = np.stack([*itertools.islice(latents, count)]) if count > 1 else next(latents)[None]
        yield model.render(torch.from_numpy(batch), size)


def _pack_file(model_id: bytes, signals: SignalDataset, stream: bytes, names: list[str]) -> bytes:
    runs = [(count, size) for size, count in signals.get_size_runs()]
    layout = signals.source_format.layout
    contents = container.Contents(runs, signals.bits, layout, container.pack_names(names), stream)  # type: ignore[arg-type]
    if isinstance(signals.values, ImageCollection):
        for index, page in enumerate(signals.values.pages[row] for row in signals.rows):
            if page.transparent and (alpha := page.decode()[1]) is not None:
                contents.alphas[index] = zlib.compress(np.rint(255 * alpha).astype("u1").tobytes())
    return container.pack(model_id, contents)


def _get_names(signals: SignalDataset) -> list[str]:
    """Files that were passed one by one lose their common directory, which is private."""
    if isinstance(signals.values, ImageCollection) and not Path(signals.source).is_dir():
        paths = [Path(name).parent.resolve() / Path(name).name for name in signals.names]
        shared = set.intersection(*({*path.parents} for path in paths))
        return ["/".join(path.parts[len(shared) :]) for path in paths]
    return [] if signals.row_names is None else signals.names


def _save_with_alpha(path: Path, signal: Tensor, data: bytes, bits: Any, background: Any) -> None:
    """Undo the compositing over the model's `background`, and append the alpha channel."""
    import imagecodecs

    if len(levels := container.inflate(data, signal[0].numel())) != signal[0].numel():
        raise GonError("it is damaged: an alpha channel does not have its image's size")
    alpha = np.frombuffer(levels, np.uint8).reshape(*signal.shape[1:], 1) / np.float32(255)
    background = 1.0 if background is None else background
    colors = background + (signal.permute(1, 2, 0).numpy() - background) / alpha.clip(1 / 255)
    pixels = np.rint((2**bits - 1) * np.dstack([colors, alpha]).clip(0, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels.astype(f"uint{bits}", order="C")))
