"""Writing CSV and TSV files, in which text stays text when a spreadsheet opens them."""

import codecs
import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from gon.config import Conventions
from gon.data import SignalDataset
from gon.data.tables import escape_formula
from gon.utils.errors import GonError
from gon.utils.files import open_atomic
from gon.utils.messages import track_progress


def save_table(
    path: Path, header: Sequence[str] | None, rows: Iterable[Sequence[str]], bom: bool = True
) -> None:
    """Text in `rows` must have passed `escape_formula`. Excel needs `bom` to detect UTF-8."""
    with open_atomic(path) as file:
        stream = codecs.getwriter("utf-8-sig" if bom else "utf-8")(file, "backslashreplace")
        writer = csv.writer(stream, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows([map(escape_formula, header)] if header else [])
        writer.writerows(track_progress(rows, "Writing", unit="row"))


def format_rows(texts: Iterable[Iterable], values: Iterable[np.ndarray]) -> Iterator[list[str]]:
    """Join columns of text to rows of numbers, which round-trip. NaN is an empty cell."""
    for numbers, *cells in zip(values, *texts):
        template = ",".join(["%r" if numbers.dtype == np.float64 else "%.9g"] * len(numbers))
        formatted = (template % tuple(numbers.tolist())).replace("nan", "").split(",")
        yield [escape_formula(str(cell)) for cell in cells] + formatted


def save_signal_rows(
    path: Path, batches: Iterable[Tensor], conventions: Conventions, inputs: SignalDataset | None
) -> None:
    """Write a row for each signal. The results for a table keep its rows and columns."""
    length = (first := next(batches := iter(batches))).shape[2]
    values = (row for batch in chain([first], batches) for row in batch[:, 0].cpu().numpy())
    header = list(conventions.columns) if len(conventions.columns) == length else None
    texts, order = list[list[str]](), None
    if inputs and (table := inputs.source_format.table):
        if length != len(table.roles.values):
            raise GonError(f"--out {path} keeps the input's columns, so --size does not apply")
        header, order = table.header, np.argsort([*table.texts, *table.roles.values]).tolist()
        texts = [[column[row] for row in inputs.rows] for column in table.texts.values()]
    elif inputs:
        named, label = {"name": inputs.names} if inputs.row_names else {}, conventions.label_column
        if label and inputs.labels is not None:
            named[label] = [inputs.label_names[i] for i in inputs.labels]
        header, texts = header and [*named, *header], list(named.values())
        if not header and label and label.isdecimal() and list(named) == [label]:
            order = [*range(1, length + 1)]
            order.insert(int(label), 0)  # a table with no header finds its labels by index
    rows = (row if order is None else [row[i] for i in order] for row in format_rows(texts, values))
    # A BOM would stop numpy.loadtxt from reading a table of only numbers.
    save_table(path, header, rows, bool(header) or not all(map(str.isascii, chain(*texts))))
