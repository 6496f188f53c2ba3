"""Encoding labels as indices."""

import unicodedata
from typing import Any

import numpy as np

from gon.utils.messages import log_message

MAX_LABEL_COUNT = 2000  # more distinct labels than this are ids, not classes
UNLABELED = "unlabelled"  # stored in models, so the spelling is fixed


def is_one_hot(labels: np.ndarray) -> bool:
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif"
    return is_matrix and bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def encode_labels(labels: Any, source: str) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Return each example's label index, and the label names."""
    labels = np.asarray(labels)
    labels = labels.argmax(1) if is_one_hot(labels) else labels
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    unique, indices = np.unique(labels.ravel(), return_inverse=True)
    is_float = labels.dtype.kind == "f"
    is_continuous = is_float and (unique % 1 > 0).any() and len(unique) > len(labels) / 10
    if is_continuous or labels.size != len(labels):
        reason = "they are measurements, not classes" if is_continuous else "an example has several"
        log_message(f"Ignoring the labels of {source}: {reason}")
        return None, ()
    if is_float:
        return indices, tuple(UNLABELED if x != x else str(x).removesuffix(".0") for x in unique)
    names = [unicodedata.normalize("NFKC", str(name)) or UNLABELED for name in unique]
    if len(set(names)) < len(names):
        merged, merged_indices = np.unique(names, return_inverse=True)
        return merged_indices[indices], tuple(merged.tolist())
    return indices, tuple(names)
