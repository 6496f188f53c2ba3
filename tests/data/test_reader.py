import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from gon import GonError
from gon.config import Conventions
from gon.data import Frame, read
from tests.data.samples import GRAY, RGB, read_pixels, read_text, save_image


def test_mixed_sizes_are_stretched_cropped_or_padded():
    square = np.zeros((200, 200), np.uint8)
    save_image("images/a.png", np.pad(square, [(0, 0), (100, 100)], constant_values=99))
    save_image("images/b.png", np.zeros((300, 600), np.uint8))
    assert read("images").shape == (1, 64, 128)
    stretched, cropped, padded = (
        255 * read_pixels("images", Frame(size=(16,), conventions=Conventions(framing)))[..., 0]
        for framing in ("stretch", "crop", "pad")
    )
    assert stretched[0, 0].round().tolist() == [99] * 4 + [0] * 8 + [99] * 4
    assert cropped[0].max() == 0
    assert padded[1, :, 0].tolist() == [255] * 4 + [0] * 8 + [255] * 4


def test_one_color_image_makes_training_rgb():
    save_image("images/a.png", GRAY, "RGB")
    save_image("images/b.png", GRAY > 99)
    assert read("images").channels == 1
    save_image("images/c.png", RGB)
    assert_allclose(read("images").take_raw()[:, 2], [GRAY, 255 * (GRAY > 99), RGB[..., 2]])


def test_pil_images_read_like_a_directory():
    images = [Image.new("L", (8, 8), 99), *(Image.new("RGB", (40, 32), c) for c in ("red", "blue"))]
    for index, image in enumerate(images):
        save_image(f"images/{index}.png", np.array(image))
    assert read(images).shape == (3, 32, 40)
    assert torch.equal(read(images).take(), read("images").take())


@pytest.mark.parametrize(
    "source", ["images", "images/a.png", Image.fromarray(GRAY), "mnist-sample"]
)
def test_grayscale_images_train_an_rgb_model(source):
    save_image("images/a.png", GRAY)
    actual = read(source, frame=Frame((3, 8, 8), size=(8, 8))).take([0])
    assert torch.equal(actual, read(source, frame=Frame(size=(8, 8))).take([0]).expand(1, 3, 8, 8))


def test_color_images_do_not_train_a_grayscale_model():
    save_image("images/a.png", RGB)
    with pytest.raises(GonError, match="3x8x8, but the model takes 1x8x8"):
        read("images", frame=Frame((1, 8, 8), size=(8, 8)))


def test_pixels_and_measurements_cannot_be_mixed():
    save_image("images/a.png", GRAY)
    save_image("images/b.tif", GRAY.astype(np.float32))
    with pytest.raises(GonError, match=r"a\.png and b\.tif differ in sample format"):
        read("images")


def test_text_file_is_not_an_image():
    read_text("1,2,4\n5,3,2\n", "a.txt")
    with pytest.raises(GonError, match=r"a\.txt is text, not an image"):
        read("a.txt", frame=Frame((1, 8, 8)))
