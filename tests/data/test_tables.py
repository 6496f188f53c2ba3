import csv
import io
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gon import GonError
from gon.data.tables import escape_formula
from tests.data.samples import format_csv, read_text

TABLE = "id,kind,a,b,c\nx,cat,1.5,2,-3e2\ny,dog,0.25,,4\nz,cat,7,8,9\n"
VALUES = [[1.5, 2, -300], [0.25, np.nan, 4], [7, 8, 9]]
NUMBERS = "1.5 2 -3e2\n0.25 nan 4\n7 8 9\n"


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", "\n\n,,,,\n  \n"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace(",", ", "),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace("1.5", '"1,5"').replace("0.25", '"0,25"'),
        TABLE.replace(",,", ",N/A,"),
        TABLE.replace(",,", ",NA,").replace(",", "   "),
        TABLE.replace("id,", ","),
        TABLE.replace("id,", ""),
        TABLE.partition("\n")[2],
        "Spectra of 3 March\n\n" + TABLE,
        "Spectra,,,,\nPoints,3,,,\n" + TABLE,
        "sep=,\n" + TABLE,
        "# " + TABLE,
    ],
    ids=range(20),
)
def test_dialects_read_identically(text):
    signals = read_text(text)
    np.testing.assert_array_equal(signals.take()[:, 0], VALUES)
    assert (signals.names, signals.label_names, signals.labels.tolist()) == (
        ["x", "y", "z"],
        ("cat", "dog"),
        [0, 1, 0],
    )


@pytest.mark.parametrize(
    "text",
    [
        NUMBERS,
        "  " + NUMBERS.replace("\n", " \n  "),
        NUMBERS.replace(".", ","),
        "A title\n" + NUMBERS,
        "# a b c\n" + NUMBERS,
        "0,1,2\n" + NUMBERS.replace(" ", ","),
    ],
    ids=range(6),
)
def test_numbers_without_ids_or_labels(text):
    np.testing.assert_array_equal(read_text(text, "t.txt").take()[:, 0], VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b,c\n", "no rows"),
        (TABLE + "w,cat,1,2\n", "line 5 has 4 cells"),
        (TABLE.replace(",8,", ",eight,") + "w,cat,1,2,3\n", "line 4, column b: 'eight'"),
        (TABLE.replace(",8,", ',"1,234.5",'), "line 4, column b: '1,234.5'"),
        ("a,b\n1%,2\n3%,4\n", "line 2, column a: '1%'"),
        (TABLE.replace("\nx", "\n,,mm,mm,kg\nx"), "line 2 contains no numbers"),
        (TABLE.replace("\nx", "\n,,-,-,-\nx"), "line 2 contains no numbers"),
        (NUMBERS.replace("1.5", "1.5x") + NUMBERS, "line 1, column 0"),
        (TABLE.replace(",8,", ",inf,"), "example z, at column b, contains an infinite"),
        ("a;b\n1.234;2\n5;6.789\n", "1.234 could be a decimal, or thousands.*--decimal"),
        ("a;b\n1,5;2,5\n3,5;1.234\n", "line 3, column b"),
        (TABLE + "Total,,1,2,3\n", "'Total', is not an example"),
        (TABLE.replace("cat", "caté").encode("cp1252"), "not UTF-8"),
        (TABLE.encode("utf-16"), "not UTF-8"),
        ("name\nx\ny\n", "at least two numbers"),
    ],
    ids=range(16),
)
def test_invalid_table_error_names_the_cause(text, message):
    with pytest.raises(GonError, match=rf"table\.csv.*{message}"):
        read_text(text)


@pytest.mark.parametrize("closing", ['"s6', 's6"', "s6"])
def test_stray_quote_raises_with_its_line(closing):
    rows = [["id", "a", "b"], *([f"s{index}", index**2, 1.5] for index in range(12))]
    rows[4][0], rows[7][0] = '"s3', closing
    with pytest.raises(GonError, match="line 5 has a stray quote"):
        read_text(format_csv(rows))


def test_quoted_cell_may_span_lines():
    assert read_text('id,a,b\n"x, y,\nz",1,2\nw,3,5\n').names == ["x, y,\nz", "w"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("=A1", "'=A1"),
        ("x;=1+1;", "x;'=1+1;"),
        ("x\t@a", "x\t'@a"),
        ('x;"=1"', 'x;\'"=1"'),
        ("\uff1d1", "'\uff1d1"),
        ("\tx", "'\tx"),
        ("-1.5", "-1.5"),
        ("a-b; c", "a-b; c"),
    ],
)
def test_formula_is_escaped(text, expected):
    assert escape_formula(text) == expected


@given(st.text("=+-@\uff1d;,\t\n '\"x"))
@example("'=x")
@example("x;=1+1;")
def test_escaped_text_has_no_formula_and_round_trips(suffix):
    for name in f"x{suffix}x", f"{suffix}x".strip():
        escaped, file = escape_formula(name), io.StringIO()
        assert not any(re.match("[-=+@\uff1d]", cell) for cell in re.split("[;,\t\n]", escaped))
        csv.writer(file).writerows([["id", "a", "b"], [escaped, 1, 2], ["y", 3, 5]])
        assert read_text(file.getvalue()).names[0] == name
