"""Reading signals from named datasets, directories, arrays, tables and torch Datasets."""

from gon.data.dataset import SignalDataset
from gon.data.framing import resolve_size
from gon.data.reader import Frame, read
from gon.data.single import read_one

__all__ = ["Frame", "SignalDataset", "read", "read_one", "resolve_size"]
