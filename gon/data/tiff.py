"""Decoding TIFF with tifffile, since Pillow rescales or rejects most scientific sample formats."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from gon.data.images import Decoded, Header, convert_samples
from gon.utils.errors import GonError

COLOR_MODELS = ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "SEPARATED")
MAX_PIXELS = 2 * (Image.MAX_IMAGE_PIXELS or 0)  # where Pillow raises for the other formats


def read_tiff_headers(path: Path) -> dict[int, Header]:
    """The header of each plane but thumbnails, by index."""
    with TiffFile(path, is_ome=False) as tiff:  # an OME series would include other files
        pages: list[Any] = list(tiff.pages)
        if len(pages) == 1:  # ImageJ stores a large stack under one IFD
            pages *= tiff.series[0].size // pages[0].size
        return {i: _read_header(p) for i, p in enumerate(pages) if not (i and p.subfiletype & 5)}


def _read_header(page: Any) -> Header:
    is_jpeg = page.compression == 7  # which tifffile decodes to RGB
    if page.photometric.name not in COLOR_MODELS and not is_jpeg:
        raise GonError(f"unsupported color model {page.photometric.name}")
    if page.imagelength * page.imagewidth > MAX_PIXELS:
        raise GonError(f"more than {MAX_PIXELS:,} pixels")
    size, has_alpha = (page.imagelength, page.imagewidth), bool(_find_alpha_bands(page))
    channels = page.samplesperpixel - len(_find_alpha_bands(page))
    bits = 8 * page.dtype.itemsize if page.dtype.name in ("bool", "uint8", "uint16") else 32
    if page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED):
        channels, bits = 3, 8 if page.photometric == PHOTOMETRIC.PALETTE else bits
    is_transposed = page.tags.valueof("Orientation", 1) > 4
    return size[::-1] if is_transposed else size, channels, bits, has_alpha


def _find_alpha_bands(page: Any) -> list[int]:
    """An unspecified extra sample (0) is a data band."""
    first = page.samplesperpixel - len(page.extrasamples)
    return [band for band, kind in enumerate(page.extrasamples, first) if kind]


def decode_tiff(path: Path, index: int) -> Decoded:
    with TiffFile(path, is_ome=False) as tiff:
        page: Any = tiff.pages[index if tiff.pages.is_multipage else 0]
        is_own_page = page.index == index
        planes = page.asarray() if is_own_page else tiff.asarray(out="memmap")
        plane = planes.reshape(-1, *page.shaped)[0 if is_own_page else index]
        profile, orientation = page.iccprofile, page.tags.valueof("Orientation", 1)
        colormap, bits = page.colormap, _read_header(page)[2]
    samples = np.moveaxis(plane, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    max_level = 1 if bits == 32 else 2**page.bitspersample - 1
    values, alpha = samples, None
    if bands := _find_alpha_bands(page):
        values, alpha = np.delete(samples, bands, 2), samples[..., bands[:1]] / max_level
        if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            values = values / np.where(alpha > 0, alpha, 1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        values, max_level = colormap.T[samples[..., 0]] >> 8, 255
    if bits < 32:
        values = max_level - values if page.photometric == PHOTOMETRIC.MINISWHITE else values
        if max_level != 2**bits - 1 or values.dtype.kind == "f":
            values = (values.clip(0, max_level) * ((2**bits - 1) / max_level)).round()
    values = values.astype({8: np.uint8, 16: np.uint16, 32: np.float32}[bits])
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    return convert_samples(values, alpha, profile, orientation, is_cmyk)
