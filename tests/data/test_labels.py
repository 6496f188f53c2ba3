import numpy as np
import pytest

from gon.data.labels import encode_labels

CLASSES = np.arange(12) % 3


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.eye(3)[CLASSES], ["0", "1", "2"]),
        (np.where(np.arange(12), CLASSES, np.nan), ["unlabelled", "1", "2"]),
        (np.array(["é".encode(), b"\xff"] * 6), ["é", "\\xff", "é"]),
        (np.array(["e\u0301", "\xe9", "x"] * 4), ["é", "é", "x"]),
    ],
)
def test_labels_are_encoded(labels, expected):
    indices, names = encode_labels(labels, "data")
    assert [names[index] for index in indices[:3]] == expected
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("labels", "reason"), [(np.linspace(0, 1, 12), "measurements"), (np.ones((12, 2)), "several")]
)
def test_unusable_labels_are_reported(labels, reason, capsys):
    assert encode_labels(labels, "data") == (None, ())
    assert reason in capsys.readouterr().err
