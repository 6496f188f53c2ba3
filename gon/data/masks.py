"""Masks of observed values. A masked dataset returns NaN for the others, so they cannot leak."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gon.data import arrays, directories
from gon.data.dataset import SignalDataset
from gon.data.image_collection import Page, decode_page, list_pages
from gon.utils.errors import GonError, format_items, format_shape

MASK_AFFIX = re.compile(r"^(mask|gt)[-_. ]|[-_. ](mask|gt)$", re.IGNORECASE)
OPTION = "mask (--mask)"


def apply_mask(signals: SignalDataset, mask: Any) -> SignalDataset:
    """`mask` is an array, an image file, or a directory of images named like the inputs."""
    indices = np.zeros(len(signals.values), int)
    indices[signals.rows] = np.arange(len(signals))
    if isinstance(mask, str | Path):
        if (path := Path(mask).expanduser()).suffix.lower() not in arrays.SUFFIXES:
            pages = _list_mask_pages(signals, path)
            return replace(
                signals,
                mask=lambda rows: torch.stack([_decode_mask(pages[i]) for i in indices[rows]]),
            )
        mask = np.array(arrays.load_array(path)[0])
    observed = _broadcast_mask(torch.as_tensor(mask), signals)
    return replace(signals, mask=lambda rows: observed[torch.from_numpy(indices[rows])])


def _broadcast_mask(mask: Tensor, signals: SignalDataset) -> Tensor:
    """Accepts one mask or one per input, with or without channels, or in the input's layout."""
    if mask.dtype != torch.bool and not any(((mask == 0) | (mask == x)).all() for x in (1, 255)):
        raise GonError(f"{OPTION} must be 1 (or 255) where observed and 0 elsewhere")
    subject, mask = f"{OPTION} of shape {format_shape(mask.shape)}", mask != 0
    shape, layout = (len(signals), *signals.shape), signals.source_format.layout
    if layout and mask.ndim == len(layout):
        mask = arrays.to_channels_first(mask, OPTION, layout, None)
    elif mask.ndim == len(shape) - 1 and len(mask) == len(signals):
        if len(signals) == signals.channels and (mask != mask[:1]).any():
            raise GonError(f"{subject} could be per example or per channel; give it both axes")
        mask = mask[:, None]
    try:
        return mask.expand(shape)
    except RuntimeError:
        raise GonError(f"{subject} does not fit {format_shape(shape)}") from None


def _list_mask_pages(signals: SignalDataset, path: Path) -> list[Page]:
    names, files = signals.names, directories.list_image_files(path) if path.is_dir() else [path]
    titles = (file.relative_to(path).as_posix() if file != path else str(file) for file in files)
    pages = list_pages(list(zip(titles, files)))
    if path.is_dir():
        matches = match_masks(names, [page.name for page in pages])
        if unmatched := format_items([name for name, i in zip(names, matches) if i is None]):
            raise GonError(f"--mask {path} needs exactly one mask of the same name for {unmatched}")
        pages = [pages[index] for index in matches if index is not None]
    elif len(pages) not in (1, len(names)):
        raise GonError(f"--mask {path} has {len(pages)} pages, for {len(names)} inputs")
    pages *= len(names) // len(pages)
    sizes = (size for size, count in signals.get_size_runs() for _ in range(count))
    for page, name, size in zip(pages, names, sizes):
        if page.size != size:
            actual, expected = format_shape(page.size), format_shape(size)
            raise GonError(f"--mask {page.name} is {actual}, but {name} is {expected}")
    return pages


def _decode_mask(page: Page) -> Tensor:
    values, alpha = decode_page(page, [page])
    if alpha is not None:  # an image with erased regions, or black strokes on a transparent layer
        observed = alpha > 0.99 if (values * alpha).any() else alpha < 0.5
    else:
        levels = values.max(2, keepdims=True) / (255 if page.bits == 8 else 1)
        if 0 < (peak := levels.max()) <= 1.001 / 255 or peak > 1:  # such as 0 and 1 in 8 bits
            levels = levels / peak
        observed = (levels > 0.5) & ((abs(levels - 0.5) < 0.25).mean() <= 0.25)  # not a photograph
    if not observed.any():
        raise GonError(f"--mask {page.name} must be white (or 1) where observed, else black")
    return torch.from_numpy(observed.transpose(2, 0, 1).copy())


def match_masks(names: list[str], mask_names: list[str]) -> list[int | None]:
    """Each input's mask index, by file stem, and also by subdirectory where stems repeat."""
    indices, keys = defaultdict(list), list(map(_get_match_keys, names))
    for index, name in enumerate(mask_names):
        for key in _get_match_keys(name):
            indices[key].append(index)
    counts = Counter(stem for _, stem in keys)
    matches = (indices[path] or indices["./" * (counts[stem] > 1) + stem] for path, stem in keys)
    return [match[0] if len(match) == 1 else None for match in matches]


def _get_match_keys(name: str) -> tuple[str, str]:
    file, *page = re.split(r"#(?=\d+$)", name)
    path = PurePosixPath(file.replace("\\", "/"))
    stem = f"{MASK_AFFIX.sub('', path.stem)}#{''.join(page)}"
    return f"{path.parent}/{stem}", stem
