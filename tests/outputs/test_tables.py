import codecs
import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from gon.config import Conventions, Reading
from gon.data import read
from gon.outputs.tables import format_rows, save_signal_rows, save_table


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_numbers_round_trip_through_loadtxt(dtype):
    values = torch.randn(50, 1, 8, dtype=dtype) * torch.logspace(-20, 20, 8, dtype=dtype)
    save_signal_rows(Path("a.csv"), values.split(7), Conventions(), None)
    actual = np.loadtxt("a.csv", values.numpy().dtype, delimiter=",")
    np.testing.assert_array_equal(actual, values[:, 0])


def test_text_has_one_byte_order_mark_and_no_formula():
    names = ["é", "=A1", "x;=1+1;"]
    rows = format_rows([names], np.float32([[1, 2], [np.nan, 4], [5, 7]]))
    save_table(Path("a.csv"), ["name", "µ", "@b"], rows)
    content = Path("a.csv").read_bytes()
    assert content.startswith(codecs.BOM_UTF8) and content.count(codecs.BOM_UTF8) == 1
    actual = list(csv.reader(content.decode("utf-8-sig").splitlines()))
    assert actual[:3] == [["name", "µ", "'@b"], ["é", "1", "2"], ["'=A1", "", "4"]]
    assert read("a.csv", Reading(gaps=True)).names == names
