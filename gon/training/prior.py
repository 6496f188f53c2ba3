"""Fitting a prior to a model's latents of a dataset."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gon.config import Options, Schedule
from gon.data import SignalDataset
from gon.data.splits import compute_row_digests
from gon.model import BaseGON
from gon.optimization.backend import check_device
from gon.priors import EncodedData, Prior
from gon.training.batches import crop_randomly
from gon.training.presets import is_shift_invariant
from gon.utils.devices import fork_seeded_rng
from gon.utils.errors import GonError, format_items

FLOW_SECONDS = 120
DEFAULT_SCHEDULE = Schedule(lr=6e-3, max_seconds=FLOW_SECONDS)
MAX_EXAMPLES, MAX_LATENT_VALUES = 60_000, 2**26
MIN_LABEL_COUNT = 5  # of distinct examples; rarer labels are pooled
AUGMENTED_COUNT, MAX_VIEWS = 4000, 16  # a smaller dataset gets shifted copies
POOLED_LABEL = "\0rare"


def fit_prior_to_dataset(
    model: BaseGON, signals: SignalDataset, kind: str, options: Options
) -> None:
    """Replace `model.prior`. Model files are shared, so it must not store any one example."""
    prior_class, config = Prior.named(kind), model.config
    prior_class.check_model(config)
    check_device(model.device)
    signals = model.resolution.resize_for_prior(signals)
    signals = signals.subsample(min(MAX_EXAMPLES, MAX_LATENT_VALUES // config.latent_dim))
    labels = _get_label_indices(model, signals)
    indices, labels, names = _select_examples(signals, labels, config.labels)
    previous, model.prior = model.prior, None  # so that gaps are filled as in training
    try:
        data = _encode_examples(model, signals.subset(indices.numpy()), labels, options)
        schedule = DEFAULT_SCHEDULE.override(options)
        prior = prior_class.fit(replace(config, labels=names), data, schedule)
    finally:
        model.prior = previous
    prior.frequencies.copy_(labels.bincount(minlength=len(prior.frequencies)))
    prior.data_labels = prior.outline().data_labels = config.labels
    model.prior = prior.requires_grad_(False).to(model.new_zeros(0))


def _get_label_indices(model: BaseGON, signals: SignalDataset) -> Tensor:
    if not model.config.labels:
        return torch.zeros(len(signals), dtype=torch.long)
    if signals.labels is None:
        raise GonError(f"the model has labels, but {signals.source} has none")
    indices = {name: index for index, name in enumerate(model.config.labels)}
    if unknown := [name for name in signals.label_names if name not in indices]:
        raise GonError(f"{signals.source} has labels that the model lacks: {format_items(unknown)}")
    return torch.tensor([indices[name] for name in signals.label_names])[signals.labels]


def _select_examples(
    signals: SignalDataset, labels: Tensor, names: tuple[str, ...]
) -> tuple[Tensor, Tensor, tuple[str, ...]]:
    """The indices of distinct (example, label) pairs, their labels, and those labels' names."""
    contents = np.unique(compute_row_digests(signals), return_inverse=True)[1]
    first = np.unique(contents * (1 + len(names)) + labels.numpy(), return_index=True)[1]
    indices = torch.from_numpy(np.sort(first))
    labels = labels[indices]
    is_common = labels.bincount(minlength=len(names))[: len(names)] >= MIN_LABEL_COUNT
    names = tuple(name for name, keep in zip(names, is_common) if keep)
    if not names:
        return indices, 0 * labels, ()
    labels = torch.where(is_common, is_common.cumsum(0) - 1, len(names))[labels]
    is_pooled = labels == len(names)
    if is_pooled.sum() >= MIN_LABEL_COUNT:
        return indices, labels, (*names, POOLED_LABEL)
    return indices[~is_pooled], labels[~is_pooled], names


def _encode_examples(
    model: BaseGON, signals: SignalDataset, labels: Tensor, options: Options
) -> EncodedData:
    config, flip = model.config, options.get("flip", False)
    latents = model.encode_dataset(signals).float()
    shift = options.get("shift", int(is_shift_invariant(config.shape, config.bounded)))
    view_count = max(1 + flip, min(MAX_VIEWS, AUGMENTED_COUNT // len(signals)) if shift else 1)
    view_count = min(view_count, max(1, 2 * MAX_LATENT_VALUES // latents.numel()))
    shift = shift if view_count > 1 + flip else 0

    @functools.cache
    def encode_view(index: int, mirror: bool) -> Tensor:
        with fork_seeded_rng(options.get("seed", 0) + index):
            crops = (crop_randomly(x, config.size, shift, False) for x in signals.iter_batches())
            return torch.cat([model.encode_batch(x.flip(-1) if mirror else x) for x in crops])

    def load_views(mirror: bool = False) -> Tensor:
        views = [encode_view(n, (mirror or flip) and n % 2 == 1) for n in range(1, view_count)]
        return torch.stack([latents, *views]).float()

    return EncodedData(latents, labels, load_views, model.decoder, options.get("batch_size"))
