import numpy as np
import pytest

from gon import GonError
from gon.config import Conventions
from gon.data import Frame, read
from tests.data.samples import format_csv, make_sines, read_text

VALUES = np.random.default_rng(0).random((8, 12))


@pytest.mark.parametrize(
    "header",
    [
        np.linspace(0.1, 0.9, 12),
        np.geomspace(4000, 400, 12),
        [f"{400 + 5 * index} nm" for index in range(12)],
        [f"{5 * index}%" for index in range(12)],
    ],
)
def test_axis_is_a_header(header):
    signals = read_text(format_csv([header, *VALUES]))
    assert (len(signals), signals.source_format.table.columns) == (8, list(map(str, header)))


def test_monotonic_first_row_is_data_or_ambiguous():
    assert len(read_text(format_csv(VALUES.cumsum(1)))) == 8
    text = format_csv([np.sort(VALUES[0]), *VALUES])
    with pytest.raises(GonError, match="--header or --no-header"):
        read_text(text)
    assert [len(read_text(text, header=header)) for header in (True, False)] == [8, 9]


@pytest.mark.parametrize(
    ("name", "first_column", "is_id"),
    [
        ("temperature", np.arange(20, 28), False),
        ("dose", np.arange(8), False),
        (None, np.arange(8) / 3, False),
        ("time", np.arange(20, 28), True),
        (None, np.arange(8), True),
        (None, np.arange(1, 9), True),
    ],
)
def test_evenly_spaced_first_column_is_data_unless_it_is_an_id(name, first_column, is_id):
    header = [[name, *"abcdefghijkl"]] if name else []
    signals = read_text(format_csv([*header, *np.c_[first_column, VALUES]]))
    assert signals.shape == (1, 12 if is_id else 13)
    assert read("table.csv", frame=Frame(conventions=Conventions(reader_version=1))).shape == (
        1,
        12,
    )


def test_unnamed_label_column_must_be_selected():
    text = format_csv(np.c_[np.arange(20) % 2 + 1, make_sines(20)])
    with pytest.raises(GonError, match="--label-column 0, or --label-column none"):
        read_text(text)
    with pytest.raises(GonError, match="count from 0"):
        read_text(text, label_column=1)
    assert read_text(text, label_column="none").shape == (1, 33)
    assert read_text(text, label_column=0).label_names == ("1", "2")
    signals = read("table.csv", frame=Frame((1, 32), conventions=Conventions(label_column="0")))
    assert signals.label_names == ("1", "2")


def test_unknown_column_gets_a_suggestion():
    with pytest.raises(GonError, match=r"--id-column.*nearest is 'site'"):
        read_text("site,a,b\nx,1,2\n", id_column="sit")


def test_model_selects_its_columns_by_name():
    def read_for_model(text):
        read_text(text)
        return read("table.csv", frame=Frame((1, 3), conventions=Conventions(columns=tuple("abc"))))

    for text in "extra,C,b,a\n7,3,1,2\n", "2,1,3\n":
        assert read_for_model(text).take().tolist() == [[[2, 1, 3]]]
    with pytest.raises(GonError, match=r"lacks columns.*: c"):
        read_for_model("a,b\n1,2\n")
    with pytest.raises(GonError, match="2 columns of numbers, but the model takes 3"):
        read_for_model("1,2\n")
