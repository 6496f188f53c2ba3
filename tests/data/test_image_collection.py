from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from gon import GonError
from gon.config import Conventions, Reading
from gon.data import Frame, read
from tests.data.samples import GRAY, RGB, make_pixels, read_pixels, save_image


def save_sprite(name, level):
    save_image(name, np.dstack([np.full_like(RGB, level), GRAY]))


@pytest.mark.parametrize(("levels", "background"), [([0], 1), ([255], 0), ([0, 255], 0.5)])
def test_training_background_keeps_every_image_visible(levels, background):
    for level in levels:
        save_sprite(f"images/{level}.png", level)
    signals, alpha = read("images"), GRAY / 255
    assert signals.source_format.background == background
    expected = [level / 255 * alpha + background * (1 - alpha) for level in levels]
    assert_allclose(signals.take()[:, 0], expected, atol=0.51 / 255)


def test_opaque_training_images_have_a_background():
    save_image("images/a.png", RGB)
    assert read("images").source_format.background == 1


@pytest.mark.parametrize(("background", "level"), [(None, 255), (1.0, 255), (0.0, 0)])
def test_model_background_is_independent_of_other_files(background, level):
    frame = Frame((3, 16, 24), conventions=Conventions(background=background))
    save_sprite("images/a.png", 100)
    assert read_pixels("images", frame)[0, 0, 0, 0] == level / 255
    save_sprite("images/b.png", level)
    with pytest.raises(GonError, match=r"^b\.png would be invisible"):
        read("images", frame=frame)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_every_page_is_an_example(suffix):
    pages = make_pixels(7, 6, 6)
    first, *others = map(Image.fromarray, pages)
    first.save(f"stack.{suffix}", save_all=True, append_images=others, lossless=True)
    signals = read(f"stack.{suffix}")
    assert_allclose(signals.take_raw()[:, 0], pages)
    assert signals.names[-1] == f"stack.{suffix}#7"


def test_broken_images_are_all_listed_or_all_skipped():
    for name in "abcd":
        save_image(f"images/{name}.png", RGB if name == "d" else 255 - RGB)
    Path("images/c.png").write_bytes(Path("images/c.png").read_bytes()[:60])
    with pytest.raises(GonError, match=r"cannot read .*c\.png"):
        read("images")
    Path("images/a.png").write_bytes(b"")
    with pytest.raises(GonError, match=r"a\.png.*c\.png.*--skip-broken"):
        read("images")
    signals = read("images", Reading(skip_broken=True))
    assert signals.names == ["b.png", "d.png"]
    assert_allclose(signals.take_raw()[1].permute(1, 2, 0), RGB)


def test_conversion_to_grayscale_is_reported(capsys):
    save_image("gray.png", GRAY, "RGB")
    save_image("color.png", RGB)
    gray, color = (read(name, frame=Frame((1, 16, 24))) for name in ("gray.png", "color.png"))
    assert_allclose(gray.take_raw()[0, 0], GRAY)
    gray.check_color_preserved()
    assert not capsys.readouterr().err
    assert_allclose(color.take_raw()[0, 0], Image.fromarray(RGB).convert("L"), atol=1)
    assert "ignores the color of color.png" in capsys.readouterr().err
    with pytest.raises(GonError, match="in color"):
        color.check_color_preserved()
