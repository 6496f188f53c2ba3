"""Reading delimited text with one example in each row."""

import csv
import itertools
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from gon.config import Conventions, Reading
from gon.data import columns
from gon.data.columns import MISSING_CELLS, Columns, Roles, is_number, looks_numeric
from gon.utils.errors import GonError, format_items
from gon.utils.messages import log_message, track_progress

SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".tab")
DELIMITERS = ("\t", ";", ",", "|", " ")  # in order of preference
HEAD_LINES, HEAD_CHARACTERS, HEAD_CELLS = 1000, 2**20, 2**16  # that the format is inferred from
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
# A spreadsheet starts a new cell after whichever delimiter its locale uses.
FORMULA_START = r"""(?<![^;,\t\r\n])(?=[ '"]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?='*[\t\r])"""


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A table without its values, so that results can be written in the same format."""

    header: list[str] | None
    roles: Roles
    texts: dict[int, list[str]]  # the cells of the other columns

    @property
    def columns(self) -> list[str]:
        return list(map(self.name, self.roles.values))

    def name(self, column: int) -> str:
        return self.header[column] if self.header else str(column)


def read_table(
    path: Path, reading: Reading, model: Conventions, length: int | None
) -> tuple[Table, np.ndarray, list[str] | None, np.ndarray | None]:
    """Return the table, its (N, L) values, its ids and its labels. A model takes `length`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            table, values = _parse_table(file, reading, model, length)
    except UnicodeDecodeError:
        raise GonError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (GonError, csv.Error) as error:
        raise GonError(f"{path}: {error}") from error
    _, id_column, label_column = table.roles
    if unused := [table.name(i) for i in table.texts if i not in (id_column, label_column)]:
        log_message(f"The model ignores these columns of {path}: {format_items(unused)}")
    ids = None if id_column is None else table.texts[id_column]
    if ids and ids[-1].casefold() in ("total", "totals", "sum", "grand total"):
        raise GonError(f"{path}: its last row, {ids[-1]!r}, is not an example; remove it")
    if label_column is None:
        return table, values, ids, None
    labels = table.texts[label_column]
    is_numeric = all(is_number(cell) or cell.casefold() in MISSING_CELLS for cell in labels)
    return table, values, ids, columns.parse_numbers(labels) if is_numeric else np.array(labels)


def _parse_table(
    file: TextIO, reading: Reading, model: Conventions, length: int | None
) -> tuple[Table, np.ndarray]:
    if reading.layout not in (None, "NL"):
        raise GonError("a table has one example in each row, so --layout does not apply")
    lines = file.readlines(HEAD_CHARACTERS)
    lines += itertools.islice(file, max(0, 12 - len(lines)))
    delimiter = max(DELIMITERS, key=lambda x: _score_delimiter(lines[:HEAD_LINES][-10:], x))
    rows = _iter_rows(itertools.chain(lines, file), delimiter)
    head = list(itertools.islice(rows, min(HEAD_LINES, len(lines))))
    header, body = _split_header(head, reading.header, model.columns)
    width = len(header or body[0].cells)
    roles = columns.assign_roles(header, _get_columns(body, width), reading, model, length)
    has_decimal_comma = (reading.decimal or _infer_decimal_mark(body, roles, delimiter)) == ","
    table = Table(header or None, roles, {i: [] for i in sorted({*range(width)} - {*roles.values})})

    values, pack = bytearray(), struct.Struct(f"{len(roles.values)}d").pack
    get_values = itemgetter(*roles.values)
    for row in track_progress(itertools.chain(body, rows), "Reading", unit="row"):
        if len(row.cells) != width:
            raise GonError(f"line {row.line} has {len(row.cells)} cells, but others have {width}")
        cells = get_values(row.cells)
        if header and not values and not any(is_number(cell.strip()) for cell in cells):
            raise GonError(f"line {row.line} contains no numbers; if it lists units, remove it")
        if has_decimal_comma:  # a point then becomes invalid, as it could separate thousands
            cells = "\0".join(cells).replace(".", "?").replace(",", ".").split("\0")
        try:
            values += pack(*map(float, [cell or "nan" for cell in cells] if "" in cells else cells))
        except ValueError:
            values += pack(*(_parse_cell(c, i, row, table) for c, i in zip(cells, roles.values)))
        for column, texts in table.texts.items():
            texts.append(_unescape_formula(row.cells[column].strip()))
    return table, np.frombuffer(values).reshape(-1, len(roles.values))


def _iter_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        for cell in cells if reader.line_num > line else ():  # a quoted cell spans lines
            parts = re.split(f"[{delimiter}\r\n]", cell)
            if len(parts) >= len(cells) and sum(is_number(part.strip()) for part in parts) > 1:
                raise GonError(f"line {line} has a stray quote, which merges the rows after it")
        if any(map(str.strip, cells)):
            yield Row(line, cells)
        line = reader.line_num + 1


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """The fraction of cells that are numbers, with each line parsed alone."""
    rows = [row.cells for line in lines for row in _iter_rows([line[:4096]], delimiter)]
    cells = [cell.strip() for row in rows if len(row) > 1 for cell in row]
    number_count = sum(not cell or is_number(cell) for cell in cells)
    return round(number_count / max(1, sum(map(len, rows))), 1)


def _get_columns(rows: list[Row], width: int) -> Columns:
    complete = [row.cells for row in rows if len(row.cells) == width][: max(8, HEAD_CELLS // width)]
    return [tuple(map(str.strip, cells)) for cells in zip(*complete or [[""] * width])]


def _split_header(
    rows: list[Row], has_header: bool | None, expected: tuple[str, ...]
) -> tuple[list[str], list[Row]]:
    """Return the header, which may be empty, and the data rows. Title lines are skipped."""
    if not rows:
        raise GonError("it is empty")
    width = Counter(len(row.cells) for row in rows[::-1]).most_common(1)[0][0]

    def is_full(row: Row) -> bool:
        return abs(len(row.cells) - width) <= 1 and 2 * sum(map(bool, row.cells)) > width

    def is_title(row: Row) -> bool:
        numeric = [looks_numeric(cell.strip()) for cell in row.cells if cell.strip()]
        return not any(numeric) or (len(row.cells) != width and not all(numeric))

    start = next((index for index, row in enumerate(rows) if is_full(row)), 0)
    first, body = [cell.strip() for cell in rows[start].cells], rows[start + 1 :]
    sample = _get_columns(body or rows[start:], width)
    if first[0].startswith("# ") or first[0] == "#":  # as numpy.savetxt writes a header
        first = [first[0][2:]] * (first[0] != "#" or len(first) == width) + first[1:]
    is_counter = sample[0] == tuple(map(str, range(1, len(sample[0]) + 1)))
    if len(first) == width - 1 and not any(sample[-1]):
        first = [*first, ""]  # the data rows end in a delimiter
    elif len(first) == width - 1 and (is_counter or not all(map(looks_numeric, sample[0]))):
        first = ["", *first]  # R omits the name of the id column
    first = first if any(first[width:]) else first[:width]
    if has_header is None and len(first) != width and is_title(rows[start]):
        return _split_header(body, None, expected)
    if not (columns.is_header(first, sample, expected) if has_header is None else has_header):
        return [], [*itertools.dropwhile(is_title, rows[:start]), *rows[start:]]
    if not body:
        raise GonError("it has a header, but no rows")
    if len(first) != width:
        raise GonError(f"its header has {len(first)} names, but its rows have {width} cells")
    return list(map(_unescape_formula, first)), body


def _infer_decimal_mark(rows: list[Row], roles: Roles, delimiter: str) -> str:
    cells = (row.cells[i].strip() for row in rows for i in roles.values[:200] if i < len(row.cells))
    marked = [cell for cell in cells if ("," in cell or "." in cell) and is_number(cell)]
    decimals = [cell for cell in marked if not THOUSANDS.fullmatch(cell)]
    if marked and not decimals and (delimiter == ";" or any("," in cell for cell in marked)):
        raise GonError(f"{marked[0]} could be a decimal, or thousands; pass --decimal")
    return "," if 2 * sum("," in cell for cell in decimals) > len(decimals) else "."


def _parse_cell(cell: str, column: int, row: Row, table: Table) -> float:
    try:
        return np.nan if cell.strip().casefold() in MISSING_CELLS else float(cell)
    except ValueError:
        raise GonError(
            f"line {row.line}, column {table.name(column)}: {row.cells[column]!r} is not a "
            "plain number (leave gaps empty; write no units or thousands marks; see --decimal)"
        ) from None


def escape_formula(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could start a formula."""
    return text if is_number(text) else re.sub(FORMULA_START, "'", text)


def _unescape_formula(text: str) -> str:
    original = re.sub(f"(?:{FORMULA_START})'", "", text) if "'" in text else text
    return original if original == text or escape_formula(original) == text else text
