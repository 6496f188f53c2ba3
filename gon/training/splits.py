"""Reading a run's data, and splitting it."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gon.config import Conventions, ModelConfig, Options, apply_overrides, per_axis
from gon.data import SignalDataset
from gon.data.labels import MAX_LABEL_COUNT
from gon.data.splits import compute_fingerprint, compute_row_digests, split_validation
from gon.data.statistics import Statistics, compute_statistics
from gon.data.tiles import choose_tile_size, split_into_tiles
from gon.storage.runs import Checkpoint, Source, check_same_data
from gon.utils.errors import GonError, check_example
from gon.utils.messages import log_message

VALIDATION_VALUES = 2**20


@dataclass(frozen=True)
class Splits:
    """A run's data. For a native model, all but `untiled` hold tiles."""

    examples: SignalDataset  # training and validation together
    training: SignalDataset
    validation: SignalDataset  # a subset that is quick to score
    held_out: SignalDataset  # a named dataset's test split, or else all validation examples
    untiled: tuple[SignalDataset, SignalDataset]  # the full training and validation sets
    source: Source
    fingerprint: str
    scaling: Any

    @property
    def has_validation(self) -> bool:
        """A tiny dataset is validated on its training examples."""
        return self.untiled[0] is not self.untiled[1]

    @functools.cached_property
    def statistics(self) -> Statistics:
        """Of all examples, so that whether a value is an outlier does not depend on the split."""
        return compute_statistics(self.examples, self.scaling, not self.source.reading.layout)

    @functools.cached_property
    def has_gaps(self) -> bool:
        return self.examples.has_gaps()


def read_splits(
    data: Any, options: Options, saved: Checkpoint | None, parent: ModelConfig | None, out: Path
) -> Splits:
    """`saved` is the checkpoint to resume, and `parent` the model that `init` starts from."""
    source = saved.source if saved else Source(conventions=Conventions(reader_version=2))
    if parent:
        conventions = Conventions(parent.conventions.framing, reader_version=2)
        shape = parent.shape if (parent.shape[0], len(parent.size)) == (3, 2) else None
        source = Source(
            size=parent.size, conventions=conventions, native=parent.native, shape=shape
        )
    source = source.locate(data, apply_overrides(source.reading, options))
    source = apply_overrides(source, options)
    framing = options.get("framing", source.conventions.framing)
    source = replace(source, conventions=replace(source.conventions, framing=framing))
    if source.location and Path(source.location).resolve() == out.resolve():
        raise GonError(f"--out {out} is the data's own directory; choose another")
    signals = source.read(in_memory=data)
    if (label_count := len(signals.label_names)) > MAX_LABEL_COUNT:
        log_message(f"Ignoring {label_count:,} labels: the limit is {MAX_LABEL_COUNT:,}")
        signals = replace(signals, row_labels=None, label_names=())
    digests = compute_row_digests(signals)
    if saved:
        check_same_data(signals, digests, saved.fingerprint, out)
    fingerprint = compute_fingerprint(signals, digests)
    training, validation = untiled = split_validation(signals, digests)
    has_validation = validation is not training
    if source.native:
        size = source.size or (saved and saved.settings.model.size)
        size = size or choose_tile_size(signals, "quality" in options)
        size = per_axis("size", size, len(signals.sizes[0]))
        tiles, rows = split_into_tiles(signals, size, to_grayscale=not source.shape)
        if tiles.channels < signals.channels:  # grayscale images that were saved as RGB
            untiled = split_validation(signals.to_grayscale(), digests)
        signals = tiles
        training, validation = (tiles.subset(np.isin(rows, split.rows)) for split in untiled)
        validation = validation.subset(validation.get_permutation())
    check_example(signals.shape, signals.source)

    name = "test" if source.dataset_name else "validation" if has_validation else "training"
    held_out = source.read("test") if source.dataset_name else validation
    held_out = replace(held_out, source=f"the {name} set of {signals.source}")
    validation = validation.subset(slice(max(4, VALIDATION_VALUES // math.prod(signals.shape))))
    scaling = options.get("scaling", "auto")
    return Splits(signals, training, validation, held_out, untiled, source, fingerprint, scaling)
