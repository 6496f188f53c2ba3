"""Fingerprints of datasets, and a validation split that keeps duplicates on one side."""

import hashlib

import numpy as np

from gon.data.dataset import SignalDataset
from gon.utils.messages import track_progress

MAX_VALIDATION_COUNT = 1000


def compute_row_digests(signals: SignalDataset) -> np.ndarray:
    """Hash each example's values, without its label."""
    digests = list[bytes]()
    for rows in track_progress(list(signals.iter_slices()), "Hashing"):
        if isinstance(signals.values, np.ndarray):
            batch = np.ascontiguousarray(signals.values[signals.rows[rows]])
        else:
            batch = signals.take_raw(rows).cpu().contiguous().numpy()
        digests += (hashlib.sha256(row.data).digest()[:16] for row in batch)
    return np.frombuffer(b"".join(digests), "V16")


def compute_fingerprint(signals: SignalDataset, digests: np.ndarray) -> str:
    """Hash all labels and values, but not the values of a Dataset with random transforms."""
    labels = None if signals.labels is None else signals.labels.tolist()
    metadata = ascii((len(signals), signals.channels, signals.sizes, signals.label_names, labels))
    values = b"" if signals.redraw else digests.tobytes()
    return hashlib.sha256(metadata.encode() + values).hexdigest()


def split_validation(
    signals: SignalDataset, digests: np.ndarray | None = None
) -> tuple[SignalDataset, SignalDataset]:
    """Return the training set, and a shuffled 5 to 10%. Below 10 examples, both are `signals`."""
    remaining = min(MAX_VALIDATION_COUNT, max(len(signals) // 20, min(50, len(signals) // 10)))
    digests = compute_row_digests(signals) if digests is None else digests
    _, groups, counts = np.unique(digests, return_inverse=True, return_counts=True)
    order, is_held_out = signals.get_permutation(), np.zeros(len(counts), bool)
    if remaining and counts.min() <= len(signals) // 5:
        remaining = max(remaining, int(counts.min()))
    for group in groups[order]:
        if not remaining:
            break
        if not is_held_out[group] and counts[group] <= remaining:
            is_held_out[group], remaining = True, remaining - counts[group]
    if not is_held_out.any():
        return signals, signals
    return signals.subset(~is_held_out[groups]), signals.subset(order[is_held_out[groups[order]]])
