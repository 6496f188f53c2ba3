"""Progress bars, and messages on the "gon" logger, which writes to standard error."""

import logging
import os
import sys
from collections.abc import Iterable

from tqdm import tqdm

from gon.utils.errors import escape_control_characters


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


_logger = logging.getLogger("gon")
_logger.addHandler(_TqdmHandler())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False


def log_message(*lines: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        _logger.info("\n".join(map(escape_control_characters, lines)))


def track_progress[T](
    items: Iterable[T], title: str, total: int | None = None, unit: str = ""
) -> Iterable[T]:
    """Work that takes more than a second shows a bar."""
    if isinstance(items, list) and len(items) < 2:
        return items
    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, title, total, leave=False, unit=unit, delay=1, mininterval=interval)


def format_table(rows: dict[str, dict], columns: Iterable[str]) -> list[str]:
    """The lines of a table with a title for each row."""
    columns = [name for name in columns if any(name in row for row in rows.values())]
    lines = [["", *columns]]
    for title, row in rows.items():
        values = (row.get(name, "") for name in columns)
        lines.append([title, *(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values)])
    widths = [max(map(len, column)) for column in zip(*lines)]
    return [
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    ]
