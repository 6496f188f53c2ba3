"""Detecting a table's header, and its id, label and value columns."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gon.config import Conventions, Reading
from gon.utils.errors import GonError, format_items, format_option

MISSING_CELLS = {"", "na", "n/a", "nan", "null", "none", "#n/a", "?", "-", "--"}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
FORMATTED_NUMBER = re.compile(r"[-+(\u2212$€£\s]*\d[\d.,'\s]*(%|\)|[$€£]|\s[^\d\s]{1,4})?")
ID_NAMES = {"", "id", "name", "index", "sample", "file", "filename", "time", "timestamp", "date"}
LABEL_NAMES = {"label", "labels", "class", "category", "target"}
MAX_UNNAMED_CLASSES = 20

Columns = list[tuple[str, ...]]  # the first cells of each column


class Roles(NamedTuple):
    values: list[int]
    id: int | None = None
    label: int | None = None


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def looks_numeric(cell: str) -> bool:
    """Includes 12% and 1,234.5, so that such a column is an error rather than ignored text."""
    return is_number(cell) or bool(FORMATTED_NUMBER.fullmatch(cell))


def parse_numbers(cells: Iterable[str]) -> np.ndarray:
    return np.array([float(c.replace(",", ".")) if is_number(c) else np.nan for c in cells])


def is_header(first: list[str], columns: Columns, expected: Sequence[str]) -> bool:
    """Names above numeric columns are a header, and so is an axis, such as wavelengths."""
    numeric = [i for i in _find_numeric_columns(columns) if i < len(first)]
    cells = [first[i] for i in numeric if first[i].casefold() not in MISSING_CELLS]
    if not numeric or (expected and set(map(_normalize, expected)) <= set(map(_normalize, first))):
        return True
    axis = parse_numbers(filter(is_number, cells))
    if cells and not len(axis):  # which includes numbers with units, such as 400 nm
        return True
    if name_count := sum(not looks_numeric(cell) for cell in cells):  # a few may be typos
        return 2 * name_count >= len(numeric) or (len(axis) > 4 and _is_monotonic(axis))
    if len(axis) < 2 or not _is_monotonic(axis):
        return False
    rows = np.array([parse_numbers(columns[i]) for i in numeric if is_number(first[i])]).T
    if 2 * sum(map(_is_evenly_spaced, rows)) < len(rows) and _is_evenly_spaced(axis):
        return len(axis) > 4 or axis.tolist() == list(range(len(axis)))
    if len(axis) <= 8 or 10 * sum(map(_is_monotonic, rows)) > len(rows):
        return False
    if not np.nanmin(rows) <= np.median(axis) <= np.nanmax(rows):
        return True
    raise GonError("its first row could be an axis or an example; pass --header or --no-header")


def assign_roles(
    header: list[str], columns: Columns, reading: Reading, model: Conventions, length: int | None
) -> Roles:
    """`header` is empty if there is none. `length` is the column count that the model takes."""
    names, row_count = header or list(map(str, range(len(columns)))), len(columns[0])
    free, numeric = list(range(len(columns))), set(_find_numeric_columns(columns))
    while len(free) > (length or 1) and not any([*header[len(free) - 1 :][:1], *columns[free[-1]]]):
        free.pop()  # rows that end in a delimiter

    def take_column(option: str, name: str | None, candidates: list[int]) -> int | None:
        if name:
            candidates = [] if name == "none" else [_find_column(option, name, names)]
        if candidates and candidates[0] in free:
            free.remove(candidates[0])
        return candidates[0] if candidates else None

    def find_named(choices: set[str]) -> list[int]:
        return [i for i in free if _normalize(names[i]) in choices and (names[i] or not i)]

    stored = model.label_column if model.label_column in names else None
    if stored and not header:  # this table may lack the model's label column
        has_labels = len(free) > length if length else _is_categorical(columns[int(stored)])
        stored = stored if has_labels else None
    label = take_column("label_column", reading.label_column or stored, find_named(LABEL_NAMES))
    ids = [i for i in free if i not in numeric and len(set(columns[i])) == row_count]
    repeating = [i for i in free if i not in numeric and i not in ids]
    if row_count > 4 and len(numeric & set(free)) > (length or 0):
        numbers = parse_numbers(columns[free[0]])
        is_counter = not header and (numbers - np.arange(row_count) == (numbers[0] == 1)).all()
        if is_counter or (model.reader_version < 2 and _is_evenly_spaced(numbers)):
            ids.append(free[0])
    id_column = take_column("id_column", reading.id_column, find_named(ID_NAMES) + ids)
    repeating = [i for i in repeating if i in free]
    if label is None and not reading.label_column and len(repeating) == 1:
        label = take_column("label_column", None, repeating)
    elif (
        reading.label_column and label in numeric and not _is_categorical(columns[label], row_count)
    ):
        hint = "" if header else "; columns with no header count from 0"
        raise GonError(f"--label-column {names[label]} contains measurements, not labels{hint}")

    values = sorted(numeric & set(free) - set(find_named(ID_NAMES)))
    if header and 0 < len(model.columns) == len(set(map(_normalize, model.columns))):
        indices = {_normalize(header[i]): i for i in free}
        if missing := format_items([c for c in model.columns if _normalize(c) not in indices]):
            raise GonError(f"it lacks columns that the model was trained on: {missing}")
        values = [indices[_normalize(name)] for name in model.columns]
    elif not (header or reading.label_column) and label is None and 4 < len(values) != length:
        categorical = [i for i in values if row_count > 4 and _is_categorical(columns[i])]
        if categorical in (values[:1], values[-1:]):
            advice = f"pass --label-column {categorical[0]}, or --label-column none"
            raise GonError(f"its column {categorical[0]} could be labels or values; {advice}")
    if len(values) < 2:
        raise GonError("it must have one example in each row, with at least two numbers")
    if length and len(values) != length:
        raise GonError(f"it has {len(values)} columns of numbers, but the model takes {length}")
    return Roles(values, id_column, label)


def _find_column(option: str, name: str, names: list[str]) -> int:
    if _normalize(name) in (keys := list(map(_normalize, names))):
        return keys.index(_normalize(name))
    if re.fullmatch(r"-?\d+", name) and -len(names) <= int(name) < len(names):
        return int(name) % len(names)
    closest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
    raise GonError(
        f"{format_option(option)}: it has no column {name!r}; the nearest is {closest!r}"
    )


def _normalize(name: str) -> str:
    """Equal for names that differ only in case, or in how a number is written."""
    name = name.strip().casefold()
    return str(float(name.replace(",", "."))) if is_number(name) else name


def _find_numeric_columns(columns: Columns) -> list[int]:
    filled = ([c for c in cells if c.casefold() not in MISSING_CELLS] for cells in columns)
    return [i for i, cells in enumerate(filled) if 2 * sum(map(looks_numeric, cells)) >= len(cells)]


def _is_categorical(cells: Sequence[str], max_count: int = MAX_UNNAMED_CLASSES) -> bool:
    unique = np.unique(parse_numbers(filter(is_number, cells)))
    is_integer = bool((unique == unique.round()).all())
    return 0 < len(unique) <= max_count and (is_integer or len(unique) <= len(cells) / 10)


def _is_monotonic(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) > 0).all() or (np.diff(numbers) < 0).all())


def _is_evenly_spaced(numbers: np.ndarray) -> bool:
    steps = np.diff(numbers)
    return _is_monotonic(numbers) and bool(np.ptp(steps) <= 0.02 * abs(steps).max())
