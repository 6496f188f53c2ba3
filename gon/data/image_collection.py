"""A sequence of images from files or memory, decoded on demand."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageSequence
from torch import Tensor

from gon.data.images import FORMATS, Decoded, Header, decode_image, read_header
from gon.data.tiff import decode_tiff, read_tiff_headers
from gon.utils.errors import GonError, format_items, summarize_error
from gon.utils.files import is_preview_grid
from gon.utils.messages import log_message, track_progress

BACKGROUNDS = {1.0: "white", 0.0: "black", 0.5: "gray"}  # in order of preference
MIN_CONTRAST = 0.04
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

ImageSource = Path | Callable[[], Image.Image]


class Page(NamedTuple):
    """One example: an image, or one page or frame of a file that has several."""

    source: ImageSource
    position: int
    name: str
    size: tuple[int, int]
    channels: int
    bits: int
    transparent: bool

    def decode(self, min_size: Sequence[int] | None = None) -> Decoded:
        """A JPEG much larger than `min_size` is decoded at a reduced size, which is faster."""
        if not isinstance(self.source, Path):
            return decode_image(self.source())
        if _is_tiff(self.source):
            return decode_tiff(self.source, self.position)
        with Image.open(self.source, formats=FORMATS) as image:
            image.seek(self.position)
            if min_size:
                image.draft(None, (4 * max(min_size),) * 2)
            return decode_image(image)


@dataclass(frozen=True, eq=False)
class ImageCollection:
    pages: Sequence[Page]
    channels: int
    background: float
    desaturated: set[str] = field(default_factory=set)  # the first name that lost its color

    def __len__(self) -> int:
        return len(self.pages)

    def load(self, index: int, min_size: Sequence[int] | None = None) -> Tensor:
        """Return (1, C, H, W), composited over the background."""
        page = self.pages[index]
        values, alpha = decode_page(page, self.pages, min_size)
        if alpha is not None:
            values = values * alpha + (255 if page.bits == 8 else 1) * self.background * (1 - alpha)
        if values.shape[2] > self.channels:
            if not self.desaturated and (values != values[..., :1]).any():
                self.desaturated.add(page.name)
                log_message(f"The model is grayscale, so it ignores the color of {page.name}")
            values = (values @ LUMA)[..., None]
        if page.bits == 8 and values.dtype != np.uint8:
            values = values.round().astype(np.uint8)
        return torch.from_numpy(values.transpose(2, 0, 1).copy()).expand(1, self.channels, -1, -1)


def choose_background(pages: Sequence[Page], candidates: Iterable[float]) -> float:
    """The first of `candidates` against which every transparent image is visible."""
    transparent = [page for page in pages if page.transparent]

    def is_invisible(page: Page, level: float) -> bool:
        values, alpha = decode_page(page, pages)
        contrast = abs(values / np.float32(255 if page.bits == 8 else 1) - level).max(2)
        return alpha is not None and (contrast * alpha[..., 0]).sum() < MIN_CONTRAST * alpha.sum()

    for level in candidates:
        flags = map_images(partial(is_invisible, level=level), transparent, pages[0].source)
        if not (names := [page.name for page in itertools.compress(transparent, flags)]):
            return level
    raise GonError(
        f"{format_items(names)} would be invisible on the model's {BACKGROUNDS[level]} "
        "background; replace the transparency with an opaque color"
    )


def list_pages(
    sources: list[tuple[str, ImageSource]], skip_broken: bool = False, skip_grids: bool = False
) -> list[Page]:
    """Read the header of every page of each named source."""
    errors: dict[str, str] = {}

    def list_source_pages(named_source: tuple[str, ImageSource]) -> list[Page]:
        name, source = named_source
        if not isinstance(source, Path):
            return [Page(source, 0, name, *read_header(source()))]
        headers = _record_error(partial(_read_headers, source, skip_grids), source, errors) or {}
        return [
            Page(source, position, f"{name}#{number}" if len(headers) > 1 else name, *header)
            for number, (position, header) in enumerate(headers.items(), 1)
        ]

    groups = map_images(list_source_pages, track_progress(sources, "Listing"), sources[0][1])
    pages = list(itertools.chain.from_iterable(groups))
    return _drop_broken(pages, errors, skip_broken) if errors or skip_broken else pages


def map_images[T](function: Callable[[Any], T], items: Iterable, source: ImageSource) -> list[T]:
    """Use threads if `source` is a file. A Dataset's items seed global generators, so cannot."""
    if not isinstance(source, Path):
        return list(map(function, items))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [x for chunk in itertools.batched(items, 256) for x in pool.map(function, chunk)]


def _is_tiff(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        return file.read(2) in (b"II", b"MM")


def _read_headers(path: Path, skip_grids: bool) -> dict[int, Header]:
    if _is_tiff(path):
        return read_tiff_headers(path)
    with Image.open(path, formats=FORMATS) as image:
        if skip_grids and is_preview_grid(image):
            return {}
        if image.format == "MPO":  # a phone's JPEG, whose other frames are previews
            return {0: read_header(image)}
        return dict(enumerate(map(read_header, ImageSequence.Iterator(image))))


def decode_page(page: Page, pages: Sequence[Page], size: Sequence[int] | None = None) -> Decoded:
    try:
        return page.decode(size)
    except Exception:
        _drop_broken(pages, {}, skip=False)  # raises an error that names every broken file
        raise


def _drop_broken(pages: Sequence[Page], errors: dict[str, str], skip: bool) -> list[Page]:
    def check_page(page: Page) -> None:
        _record_error(partial(page.decode, (1,)), page.source, errors)

    files = [page for page in pages if isinstance(page.source, Path)]
    map_images(check_page, track_progress(files, "Checking"), Path())
    intact = [page for page in pages if str(page.source) not in errors]
    report = format_items([f"{file} ({errors[file]})" for file in sorted(errors)])
    if errors and not (skip and intact):
        raise GonError(f"cannot read {report}" + "; --skip-broken omits them" * bool(intact))
    if errors:
        log_message(f"Skipped {len(errors):,} broken files: {report}")
    return intact


def _record_error[T](read: Callable[[], T], source: object, errors: dict[str, str]) -> T | None:
    try:
        return read()
    except Exception as error:  # decoders raise many types
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        errors[str(source)] = "not a readable image" if is_unknown else summarize_error(error)
        return None
