from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image, ImageOps

from tests.data.samples import GRAY, RGB, make_pixels, read_pixels, save_image


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [
        ("a.PNG", None, 0),
        ("a b.bmp", None, 0),
        ("写真.tiff", None, 0),
        ("a.tga", None, 0),
        ("a.webp", None, 4),
        ("a.JPG", None, 3),
        ("cmyk.jpeg", "CMYK", 3),
        ("cmyk.tif", "CMYK", 0),
        ("opaque.png", "RGBA", 0),
        ("a.gif", None, 2),
    ],
)
def test_formats_decode_to_same_values(name, mode, tolerance):
    save_image(f"images/{name}", RGB, mode)
    assert abs(255 * read_pixels("images")[0] - RGB).mean() <= tolerance + 1e-3


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save_image(f"a.{suffix}", RGB, exif=exif)
    with Image.open(f"a.{suffix}") as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert_allclose(255 * read_pixels(f"a.{suffix}")[0], expected, atol=1e-3)


def test_8_and_16_bit_files_share_one_scale():
    levels = GRAY.astype(np.uint16) * 256 + 77
    save_image("images/a.png", levels)
    save_image("images/b.tif", levels)
    save_image("images/c.png", GRAY)
    expected = [levels / 65535, levels / 65535, GRAY / 255]
    assert_allclose(read_pixels("images")[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize(("suffix", "channels"), [("png", 3), ("ppm", 3), ("avif", 3), ("avif", 1)])
def test_high_bit_depth_keeps_precision(suffix, channels):
    levels = 5 * np.arange(16 * 16 * channels, dtype=np.uint16).reshape(16, 16, channels)
    encoders = {
        "png": lambda: imagecodecs.png_encode(levels),
        "ppm": lambda: b"P6 16 16 4095\n" + levels.astype(">u2").tobytes(),
        "avif": lambda: imagecodecs.avif_encode(levels.squeeze(), 100, bitspersample=12),
    }
    Path(f"a.{suffix}").write_bytes(encoders[suffix]())
    max_level = 65535 if suffix == "png" else 4095
    assert_allclose(read_pixels(f"a.{suffix}")[0] * max_level, levels, atol=0.05)


def test_pngsuite_matches_pypng(data_root):
    if not (files := sorted((data_root / "pngsuite").glob("*.png"))):
        pytest.skip("GON_DATA_ROOT has no pngsuite directory")
    for file in files:
        reader = png.Reader(bytes=file.read_bytes())
        reader.preamble()
        reader.sbit = None  # a hint, which pypng would apply
        width, height, rows, info = reader.asRGBA()
        rgba = np.array(list(rows)).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]
        tolerance = 0.01 if info["bitdepth"] == reader.bitdepth == 16 else 1
        assert 255 * abs(read_pixels(file)[0] - expected).max() <= tolerance, file.name


def test_wide_gamut_is_converted_to_srgb():
    colors = 40 + make_pixels(8, 8, 3) // 2
    srgb, adobe = imagecodecs.cms_profile("srgb"), imagecodecs.cms_profile("adobergb")
    encoded = imagecodecs.cms_transform(colors, srgb, adobe, colorspace="rgb", outcolorspace="rgb")
    assert abs(encoded.astype(int) - colors).max() > 20
    for name in "a.png", "a.tif":
        save_image(name, encoded, icc_profile=adobe)
        assert abs(255 * read_pixels(name)[0] - colors).max() < 3.5
    assert_allclose(read_pixels("a.png"), read_pixels(Image.open("a.png")))


@pytest.mark.parametrize("kind", ["srgb", "corrupt", "gray"])
def test_srgb_or_invalid_profile_leaves_values_unchanged(kind):
    profile = b"not a profile" if kind == "corrupt" else imagecodecs.cms_profile(kind)
    save_image("a.png", RGB, icc_profile=profile)
    assert_allclose(255 * read_pixels("a.png")[0], RGB, atol=1e-3)


def test_linear_profile_named_srgb_is_converted():
    profile = imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329), primaries=(0.64, 0.33, 0.3, 0.6, 0.15, 0.06), gamma=1.0
    )
    old_name, new_name = (name.encode("utf-16-be") for name in ("RGB built-in", "Linear sRGB "))
    assert old_name in profile
    save_image(
        "a.png", np.full((4, 4, 3), 55, np.uint8), icc_profile=profile.replace(old_name, new_name)
    )
    assert_allclose(255 * read_pixels("a.png"), 128, atol=1.01)
