import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from gon import GonError
from gon.data import read
from tests.data.samples import GRAY, RGB, make_pixels, read_pixels, save_image


def write_and_read(values, **options):
    tifffile.imwrite("a.tif", values, **options)
    return read_pixels("a.tif")


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float32", "float64"])
def test_signed_wide_and_float_samples_keep_their_values(dtype):
    values = np.tile([3 * 2**30 if dtype == "uint32" else -100, 1, 0, 100], (6, 2)).astype(dtype)
    assert_array_equal(write_and_read(values)[0, ..., 0], values)
    assert read("a.tif").bits == 32


def test_float_rgb_keeps_its_values():
    assert_array_equal(write_and_read(RGB * np.float32(3), photometric="rgb")[0], RGB * 3.0)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"byteorder": ">"}], ids=str)
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("photometric", "band_count"), [("rgb", 3), ("rgb", 4), ("minisblack", 5)])
def test_every_band_is_a_channel(photometric, band_count, planarconfig, options):
    values = make_pixels(6, 7, band_count).astype(np.uint16) * 250 + 1
    stored = np.moveaxis(values, 2, 0) if planarconfig == "separate" else values
    extra = ["unspecified"] * (band_count - (3 if photometric == "rgb" else 1))
    actual = write_and_read(
        stored, photometric=photometric, planarconfig=planarconfig, extrasamples=extra, **options
    )
    assert_allclose(65535 * actual[0], values, atol=0.01)


@pytest.mark.parametrize(("kind", "stored"), [("unassalpha", 20000), ("assocalpha", 4000)])
def test_alpha_is_composited_once(kind, stored):
    values = np.full((4, 4, 4), (stored, stored, stored, 65535 // 5), np.uint16)
    actual = write_and_read(values, photometric="rgb", extrasamples=[kind])
    assert_allclose(actual, 0.2 * 20000 / 65535 + 0.8, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(bool, 1), ("u1", 4), ("u1", 8), ("u2", 12), ("u2", 16)]
)
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_unsigned_samples_scale_to_unit_range(dtype, bits, photometric):
    values = np.linspace(0, 2**bits - 1, 64).round().astype(dtype).reshape(8, 8)
    actual = write_and_read(values, photometric=photometric, bitspersample=bits)[0, ..., 0]
    expected = values / (2**bits - 1)
    assert_allclose(actual, 1 - expected if photometric == "miniswhite" else expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "compression"), [("P", None), ("1", "group4"), ("RGB", "jpeg"), ("YCbCr", "jpeg")]
)
def test_8_bit_files_match_pillow(mode, compression):
    save_image("a.tif", RGB, mode, compression=compression)
    with Image.open("a.tif") as image:
        assert abs(255 * read_pixels("a.tif")[0] - np.array(image.convert("RGB"))).max() < 1.01


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"compression": "zlib"}])
def test_every_plane_of_a_stack_is_an_example(options):
    values = make_pixels(5, 6, 7)
    assert_allclose(255 * write_and_read(values, **options)[..., 0], values, atol=1e-3)


def test_thumbnail_is_skipped():
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(GRAY)
        tiff.write(GRAY[::4, ::4], subfiletype=1)
    assert read("a.tif").names == ["a.tif"]


def test_unsupported_color_model_raises():
    with pytest.raises(GonError, match=r"a\.tif.*CIELAB"):
        write_and_read(RGB, photometric="cielab")
