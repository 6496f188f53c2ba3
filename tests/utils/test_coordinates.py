import gon


def test_coordinates_are_pixel_centers_in_array_order():
    expected = [[y, x] for y in (-0.5, 0.5) for x in (-0.75, -0.25, 0.25, 0.75)]
    assert gon.coordinate_grid((2, 4)).tolist() == expected
    assert gon.coordinate_grid((1,)).tolist() == [[0]]
