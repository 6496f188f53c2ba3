"""Converting between the data's units and a network's, and detecting input in other units."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gon.data.dataset import SignalDataset
from gon.utils.errors import GonError
from gon.utils.messages import log_message, track_progress

OUTLIER_DISTANCE = 30  # in widths of the training range
MIN_RELATIVE_PEAK = 0.01  # input that stays below this fraction of the range is in other units
SAMPLE_VALUES, MIN_SAMPLE_ROWS = 2**20, 16


class Scaling(nn.Module):
    """A config's `centre`, `spread`, `low` and `high`: scalars, or one per channel or column."""

    centre: Any
    spread: Any
    low: Any
    high: Any

    def __init__(self, config: Any) -> None:
        super().__init__()
        channels, *size = config.shape
        self.bounded, self.is_uniform, self.by_column = config.bounded, True, False
        for name in ("centre", "spread", "low", "high"):
            if isinstance(value := getattr(config, name), tuple):
                self.is_uniform, self.by_column = False, len(value) > channels
                shape = (channels, *size) if self.by_column else (channels, *[1] * len(size))
                value = torch.tensor(value, device="cpu").view(shape)
                self.register_buffer(name, value, persistent=False)
            else:
                setattr(self, name, value)

    def normalize(self, signals: Tensor) -> Tensor:
        return (signals - self.centre) / self.spread

    def denormalize(self, signals: Tensor) -> Tensor:
        return signals * self.spread + self.centre

    def to_unit_range(self, signals: Tensor) -> Tensor:
        return (signals - self.low).div_(self.high - self.low)

    def clamp_(self, signals: Tensor) -> Tensor:
        """No-op unless the range is a true bound, as for pixels."""
        return signals.clamp_(self.low, self.high) if self.bounded else signals

    def check_size(self, size: tuple[int, ...]) -> None:
        if self.by_column and size != self.spread.shape[1:]:
            count = self.spread.shape[1]
            raise GonError(f"the model scales {count} columns separately, so cannot use {size[0]}")


def check_units(signals: SignalDataset, config: Any, spikes: bool = False) -> None:
    """Raise on input in other units than the model's, and on outliers unless `spikes` is true."""
    scaling = Scaling(config)
    for size in signals.sizes:
        scaling.check_size(size)
    if not len(signals) or (signals.bits in (8, 16) and (config.low, config.high) == (0, 1)):
        return
    is_image = signals.source_format.bits
    signals = signals.limit_size(config.shape[1:]) if is_image else replace(signals, size=None)
    count = max(MIN_SAMPLE_ROWS, 0 if spikes else SAMPLE_VALUES // math.prod(config.shape))
    batches = [batch.cpu() for batch in signals.subsample(count).iter_batches()]
    if spikes:  # the units are wrong only if they are for the most typical example
        batches = [x[None] for batch in batches for x in batch if x.nan_to_num().std() > 0]
        batches.sort(key=lambda x: float((scaling.to_unit_range(x) - 0.5).abs().nanmean()))
    if batches:
        _check_range(batches[:1] if spikes else batches, scaling, signals.source)
    if not spikes:
        check_outliers(signals, scaling)


def _check_range(batches: list[Tensor], scaling: Scaling, source: str) -> None:
    by_column = scaling.by_column and len(batches[0]) >= MIN_SAMPLE_ROWS

    def group_values(tensors: Iterable[Tensor]) -> Tensor:
        """One row for each column or channel."""
        rows = [x.flatten(1).T if by_column else x.transpose(0, 1).flatten(1) for x in tensors]
        return torch.cat(rows, 1)

    values, zeros = group_values(batches), torch.zeros_like(batches[0][:1])
    low, high = group_values([zeros + scaling.low, zeros + scaling.high]).aminmax(dim=1)
    minimum, maximum = values.nan_to_num(math.inf).amin(1), values.nan_to_num(-math.inf).amax(1)
    is_small = maximum.maximum(-minimum) < MIN_RELATIVE_PEAK * high.maximum(-low)
    is_wrong = is_small & (maximum > minimum)  # a blank input is not in other units
    is_wrong &= is_wrong.all() | (low > 0) | (high < 0)
    excess = (group_values(map(scaling.to_unit_range, batches)) - 0.5).abs() - 0.5
    limits = {0.3: 0.1, 0.75: 0.01} if scaling.bounded else {2: 0.3 if scaling.by_column else 0.05}
    for distance, fraction in limits.items():  # at most this fraction may be so far out of range
        is_wrong |= (excess > distance).sum(1) > (fraction * (~excess.isnan()).sum(1)).clamp(min=1)
    if is_wrong.any():
        i = int(is_wrong.nonzero()[0])
        location = f" in {'column' if by_column else 'channel'} {i}" * (len(is_wrong) > 1)
        raise GonError(
            f"{source} ranges from {minimum[i]:.4g} to {maximum[i]:.4g}{location}, but the model "
            f"was trained on values from {low[i]:.4g} to {high[i]:.4g}. Convert it to those "
            "units (uint8 and image files count as 0 to 1), or mark its gaps with --missing"
        )
    if scaling.bounded and (excess > 0.1).float().mean() > 0.01:
        log_message(f"{source} exceeds {low[0]:.4g} to {high[0]:.4g}, to which results are clamped")


def check_outliers(signals: SignalDataset, scaling: Scaling) -> None:
    for rows in track_progress(list(signals.iter_slices()), "Checking"):
        batch = signals.take(rows)
        extremes = torch.stack(batch.aminmax()) if scaling.is_uniform else batch
        if (scaling.to_unit_range(extremes.cpu()).abs() < OUTLIER_DISTANCE).all():
            continue
        if len(outliers := (scaling.to_unit_range(batch.cpu()).abs() > OUTLIER_DISTANCE).nonzero()):
            raise make_outlier_error(signals.subset(rows), batch, outliers[0].tolist())


def make_outlier_error(signals: SignalDataset, values: Tensor, index: list[int]) -> GonError:
    value = f"{float(values[*index]):.8g}"
    return GonError(
        f"{signals.format_location(index)} contains the outlier {value}. If it marks a gap, "
        f"fill it or pass --missing {value}; if it is real, take logarithms or remove the example"
    )
