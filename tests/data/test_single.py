import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from gon import GonError
from gon.data import read_one
from tests.data.samples import RGB, make_pixels, save_image


def test_image_array_and_stack():
    save_image("a.png", RGB)
    assert read_one("a.png").shape == read_one(RGB).shape == (3, 16, 24)
    assert read_one(np.zeros((500, 2))).shape == (2, 500)
    tifffile.imwrite("stack.tif", volume := make_pixels(5, 6, 7))
    np.testing.assert_array_equal(read_one("stack.tif").take_raw(), volume[None, None])
    with pytest.raises(GonError, match="5 signals; expected one"):
        read_one(volume, "NHW")


def test_gif_is_a_video():
    frames = [Image.fromarray(np.roll(RGB, shift, 1)) for shift in range(5)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:])
    actual = read_one("a.gif").values[0, :, 2].transpose(1, 2, 0)
    assert abs(actual - np.array(frames[2], float)).mean() < 3
    assert read_one("a.gif", size=(4, 8, 12)).take().shape == (1, 3, 4, 8, 12)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_video_rotation_is_applied(degrees):
    with av.open("a.mov", "w") as container:
        stream = container.add_stream("png", width=24, height=16, pix_fmt="rgb24")
        stream.set_display_rotation(degrees)  # counterclockwise
        for frame in av.VideoFrame.from_ndarray(RGB), av.VideoFrame.from_ndarray(RGB), None:
            container.mux(stream.encode(frame))
    expected = Image.fromarray(RGB).rotate(degrees, expand=True)
    np.testing.assert_array_equal(read_one("a.mov").values[0, :, 1].transpose(1, 2, 0), expected)


def test_nan_error_names_no_training_option():
    with pytest.raises(GonError, match=r"position 1, contains NaN; fill the missing values first$"):
        read_one(np.array([0, np.nan, 1]))
