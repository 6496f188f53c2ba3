import numpy as np

from gon.data import read
from gon.data.tiles import choose_tile_size, split_into_tiles
from tests.data.samples import make_pixels


def test_tiles_cover_each_signal_and_keep_its_label():
    images = make_pixels(2, 8, 20)
    tiles, rows = split_into_tiles(read(images).with_labels([0, 1]), (8, 8))
    assert rows.tolist() == tiles.labels.tolist() == [0, 0, 0, 1, 1, 1]
    expected = [image[:, start : start + 8] for image in images for start in (0, 6, 12)]
    np.testing.assert_array_equal(tiles.take_raw()[:, 0], expected)


def test_tile_size_is_a_multiple_of_the_cell():
    signals = read(make_pixels(1, 28, 300))
    assert (choose_tile_size(signals), choose_tile_size(signals, True)) == ((24, 128), (32, 128))
