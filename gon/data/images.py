"""Decoding one image: upright, in sRGB and at full precision."""

import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "TGA")
SUFFIXES = ".png .jpg .jpeg .jpe .jfif .webp .bmp .tif .tiff .gif .ppm .pgm .pbm .avif .tga".split()
SUFFIXES += [".heic", ".heif"]  # unreadable, but common: listing them makes them an error

Header = tuple[tuple[int, int], int, int, bool]  # size, channels, bits, has an alpha channel
Decoded = tuple[np.ndarray, np.ndarray | None]  # (H, W, C) uint8 or float32; (H, W, 1) alpha

# Pillow still raises above twice this size, which is the documented limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_header(image: Image.Image) -> Header:
    """`bits` is 8 or 16 for pixels in [0, 1], and 32 for values in their own units."""
    bits = 16 if image.mode.startswith("I;16") or _get_truncated_max_level(image) else 8
    if image.mode in ("I", "F"):
        bits = 16 if (image.format, image.mode) == ("PPM", "I") else 32
    size = image.size if _get_orientation(image) > 4 else image.size[::-1]
    return size, 1 if Image.getmodebase(image.mode) == "L" else 3, bits, image.has_transparency_data


def decode_image(image: Image.Image) -> Decoded:
    _, channels, bits, has_alpha = read_header(image)
    orientation, is_cmyk, alpha = _get_orientation(image), image.mode == "CMYK", None
    if max_level := _get_truncated_max_level(image):
        samples = np.atleast_3d(_decode_high_depth(image))
        samples = (samples * np.float32(65535 / max_level)).round().astype(np.uint16)
    elif bits > 8:
        samples = np.asarray(image, np.uint16 if bits == 16 else np.float32)[..., None]
    else:
        mode = "CMYK" if is_cmyk else "L" if channels == 1 else "RGB"
        samples = np.atleast_3d(np.asarray(image.convert(mode + "A" * has_alpha), np.uint8))
    if samples.shape[2] in (2, 4) and not is_cmyk:
        samples, alpha = samples[..., :-1], samples[..., -1:] / (2**bits - 1)
    elif "transparency" in image.info:  # a color key, which Pillow would compare in 8 bits
        alpha = (samples != image.info["transparency"]).any(2, keepdims=True)
    return convert_samples(samples, alpha, image.info.get("icc_profile", b""), orientation, is_cmyk)


def convert_samples(
    samples: np.ndarray, alpha: np.ndarray | None, profile: bytes, orientation: int, is_cmyk: bool
) -> Decoded:
    """Apply the ICC profile and EXIF orientation. Drop an alpha channel that is opaque."""
    space = "cmyk" if is_cmyk else {1: "gray", 3: "rgb"}.get(samples.shape[2])
    if profile and space and samples.dtype.kind == "u" and _needs_conversion(profile, space):
        samples = _apply_profile(samples, profile, space)
    elif is_cmyk:
        white = np.iinfo(samples.dtype).max
        rgb = (white - samples[..., :3]) * (1 - samples[..., 3:] / white)
        samples = rgb.round().astype(samples.dtype)
    samples = samples / np.float32(65535) if samples.dtype == np.uint16 else samples
    if alpha is None or alpha.min() == 1:
        return _orient(samples, orientation), None
    return _orient(samples, orientation), _orient(alpha.astype(np.float32), orientation)


def _get_truncated_max_level(image: Any) -> int | None:
    """The white level of a file that Pillow would truncate to 8 bits, unless it already has."""
    is_loaded = not getattr(image, "tile", None) and image._im is not None
    if is_loaded or not getattr(image, "filename", None) or image.mode.startswith(("I", "F")):
        return None
    if image.format == "AVIF":
        with Path(image.filename).open("rb") as file:
            flags = int.from_bytes(file.read(4096).partition(b"av1C")[2][2:3])
        return {0x40: 1023, 0x60: 4095}.get(flags & 0x60)  # high_bitdepth and twelve_bit
    if image.format == "PPM" and image.tile[0].codec_name == "ppm":
        return max_level if (max_level := image.tile[0].args[-1]) > 255 else None
    return 65535 if image.format == "PNG" and ";16" in str(image.tile[0].args) else None


def _decode_high_depth(image: Any) -> np.ndarray:
    data, shape = Path(image.filename).read_bytes(), (image.height, image.width, 3)
    if image.format == "PPM":
        return np.ndarray(shape, ">u2", data, image.tile[0].offset)
    import imagecodecs  # only a few formats need it

    if image.format == "AVIF":
        return imagecodecs.avif_decode(data, index=image.tell())
    return imagecodecs.png_decode(data)


@functools.lru_cache(16)
def _needs_conversion(profile: bytes, space: str) -> bool:
    """False for sRGB, and, as in a browser, for a corrupt profile or one of another space."""
    import imagecodecs

    probe = np.random.RandomState(0).randint(32, 224, (8, 8, 4), np.uint8)
    probe = probe[..., : {"gray": 1, "rgb": 3, "cmyk": 4}[space]]
    try:
        error = abs(_apply_profile(probe, profile, space).astype(int) - probe[..., :3]).max()
    except imagecodecs.CmsError:
        return False
    return error > 2 or b"sRGB" not in profile.replace(b"\0", b"")  # the name may be UTF-16


def _apply_profile(samples: np.ndarray, profile: bytes, space: str) -> np.ndarray:
    import imagecodecs

    samples = np.ascontiguousarray(samples[..., 0] if space == "gray" else samples)
    srgb = imagecodecs.cms_profile("srgb")
    rgb = imagecodecs.cms_transform(
        samples, profile, srgb, colorspace=space, outcolorspace="rgb", planar=False
    )
    return rgb[..., 1:2] if space == "gray" else rgb


def _get_orientation(image: Image.Image) -> int:
    # Pillow orients a TIFF itself. The base method is used as PNG's would decode the image.
    exif = Image.Image.getexif(image)
    return 1 if image.format == "TIFF" else exif.get(ExifTags.Base.Orientation, 1)


def _orient(values: np.ndarray, orientation: int) -> np.ndarray:
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
    return np.flip(values.swapaxes(0, 1) if orientation > 4 else values, flips.get(orientation, ()))
