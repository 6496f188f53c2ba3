import numpy as np

from gon.data import read
from gon.data.splits import compute_fingerprint, compute_row_digests, split_validation
from tests.data.samples import make_pixels, make_sines, save_image


def test_duplicates_stay_on_one_side():
    training, validation = split_validation(read(np.tile(make_sines(100), (3, 1))))
    assert (len(training), len(validation)) == (270, 30)
    assert not set(training.rows % 100) & set(validation.rows % 100)
    mostly_blank = read(np.vstack([np.zeros((80, 32)), make_sines(20)]))
    assert split_validation(mostly_blank)[1].rows.min() >= 80


def test_image_in_two_directories_keeps_both_labels():
    for index, image in enumerate(make_pixels(10, 4, 4)):
        save_image(f"root/a/{index}.png", image)
        save_image(f"root/b/{index}.png", image)
    training, validation = split_validation(read("root"))
    assert np.bincount(training.labels).tolist() == [9, 9]
    assert np.bincount(validation.labels).tolist() == [1, 1]


def test_fingerprint_depends_on_values_order_and_labels():
    values, labels = make_sines(4), np.array([0, 0, 1, 1])
    cases = (values, labels), (values[::-1], labels), (values, 1 - labels), (values, labels)
    datasets = [read(x).with_labels(y) for x, y in cases]
    fingerprints = [compute_fingerprint(x, compute_row_digests(x)) for x in datasets]
    assert len(set(fingerprints)) == 3 and fingerprints[0] == fingerprints[3]
