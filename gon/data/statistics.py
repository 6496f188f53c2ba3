"""The scale, range and gaps of a dataset's values."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gon.config import Scales
from gon.data.dataset import SignalDataset
from gon.data.scaling import Scaling, check_outliers, make_outlier_error
from gon.utils.errors import GonError
from gon.utils.messages import log_message

TARGET_STD = 0.3  # of normalized data; the defaults were tuned at it
MAX_NORMALIZED = 1.5  # the largest normalized magnitude, which binds for sparse data
PIXEL_SAMPLE_VALUES, SAMPLE_VALUES, MAX_SAMPLE_VALUES = 2**25, 2**22, 2**26
TRIM_FRACTION, RANGE_MARGIN = 0.05, 3  # of the examples at each end; in widths of the rest
MAX_SCALED_COLUMNS = 4096


@dataclass(frozen=True)
class Statistics:
    shape: tuple[int, ...]
    centre: Scales
    spread: Scales
    low: Scales
    high: Scales
    bounded: bool
    missing_mask: Tensor | None  # true where no example has a value; None without gaps


def compute_statistics(
    signals: SignalDataset, scaling: str = "auto", layout_is_inferred: bool = False
) -> Statistics:
    """Pixels share one scale. Measured data gets one per channel, or per column of a table."""
    shape, name = signals.shape, signals.source
    if signals.take_raw(slice(1)).dtype == torch.uint8 and scaling != "column":
        return _compute_pixel_statistics(signals, None)
    minima, maxima, missing_mask = _compute_extremes(signals)
    if missing_mask is not None and missing_mask.all():
        raise GonError(f"{name}: every value is missing")
    if scaling != "column" and _contains_pixels(signals, minima, maxima):
        return _compute_pixel_statistics(signals, missing_mask)
    if scaling == "column" and len(shape) > 2:
        raise GonError(f"--scaling column is for 1-D signals and tables, and {name} is neither")
    count = min(max(32, SAMPLE_VALUES // math.prod(shape)), MAX_SAMPLE_VALUES // math.prod(shape))
    subset = signals.subsample(max(1, count))
    sample, by_column = subset.take().float(), scaling == "column"
    if scaling == "auto" and len(shape) == 2 and 1 < shape[1] <= MAX_SCALED_COLUMNS:
        by_column = any(map(_has_mixed_scales, sample.unbind(1)))
        if by_column:
            log_message(f"The columns of {name} differ in scale, so each gets its own (--scaling)")
    if layout_is_inferred and signals.source_format.layout == "NHW":
        _check_image_axes(sample[:, 0], name)

    groups = sample.flatten(1)[..., None] if by_column else sample.flatten(2)  # (N, scales, values)
    if (sentinel := _find_sentinel(groups)) is not None:
        raise make_outlier_error(subset, sample, (sample == sentinel).nonzero()[0].tolist())
    minima = minima.view(len(groups[0]), -1).amin(1)
    maxima = maxima.view(len(groups[0]), -1).amax(1)
    low, high = _compute_robust_range(groups)
    low, high = low.maximum(minima), high.minimum(maxima)
    mean, std = _compute_moments(groups.clamp(low[:, None], high[:, None]))
    if len(indices := ((std > 0) & (std < 1e-5 * mean.abs())).nonzero()):
        raise GonError(
            f"{name} varies by {std[indices[0, 0]]:.3g} around {mean[indices[0, 0]]:.6g}, "
            "too finely for float32; subtract that offset"
        )
    scales = _compute_scales(*(x.double().numpy() for x in (mean, std, low, high)))
    statistics = Statistics(shape, *scales, False, missing_mask)
    if (minima < low).any() or (maxima > high).any():
        check_outliers(signals, Scaling(statistics))
        log_message(f"A few values of {name} lie far beyond the rest, so training clips them")
    return statistics


def scale_to_unit_range(statistics: Statistics) -> Statistics:
    """For a network whose output is in [0, 1]."""
    width = _to_scales(np.subtract(statistics.high, statistics.low))
    return replace(statistics, centre=statistics.low, spread=width)


def _contains_pixels(signals: SignalDataset, minima: Tensor, maxima: Tensor) -> bool:
    """Floats must be 8- or 16-bit levels that use much of [0, 1] in every channel."""
    if signals.bits == 8 or str(getattr(signals.values, "dtype", "")) == "bool":
        return True
    peaks = maxima.flatten(1).amax(1)
    is_dark = peaks.max() < 0.5 or ((peaks > 0) & (peaks < 0.1)).any()
    if minima.ndim < 3 or minima.min() < 0 or peaks.max() > 1 or is_dark:
        return False
    subset = replace(signals, size=None).subsample(1 + SAMPLE_VALUES // minima.numel())
    levels = (65535 * batch for batch in subset.iter_batches())  # 65535 is a multiple of 255
    return signals.bits == 16 or not any(((x - x.round()).abs() > 0.02).any() for x in levels)


def _compute_pixel_statistics(signals: SignalDataset, missing_mask: Tensor | None) -> Statistics:
    count, total, squares = 0, 0.0, 0.0
    for batch in signals.subsample(
        1 + PIXEL_SAMPLE_VALUES // math.prod(signals.shape)
    ).iter_batches():
        values = (batch if missing_mask is None else batch[~batch.isnan()]).double()
        count, total = count + values.numel(), total + float(values.sum())
        squares += float(values.square().sum())
    mean = total / max(1, count)
    std = math.sqrt(max(0, squares / max(1, count) - mean**2))
    spread = max(std / TARGET_STD, max(mean, 1 - mean) / MAX_NORMALIZED)
    return Statistics(signals.shape, mean, spread, 0.0, 1.0, True, missing_mask)


def _compute_extremes(signals: SignalDataset) -> tuple[Tensor, Tensor, Tensor | None]:
    """The minimum and maximum at each position, and the missing mask."""
    minima, maxima = torch.full(signals.shape, math.inf), torch.full(signals.shape, -math.inf)
    has_gaps = False
    for batch in signals.iter_batches("Computing statistics"):
        low, high = batch.amin(0), batch.amax(0)
        if low.isnan().any():
            low, high = batch.nan_to_num(math.inf).amin(0), batch.nan_to_num(-math.inf).amax(0)
            has_gaps = True
        minima, maxima = minima.minimum(low.float()), maxima.maximum(high.float())
    return minima, maxima, minima > maxima if has_gaps else None


def _compute_robust_range(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The range of each group without its most extreme examples, plus a margin."""
    bounds = []
    for sign in (-1, 1):
        peaks = (sign * groups).nan_to_num(-math.inf).amax(2).sort(0, descending=True).values
        counts = (peaks > -math.inf).sum(0)
        ranks = torch.where(counts >= 4, (TRIM_FRACTION * counts).ceil().long(), 0)
        bounds.append(sign * peaks.gather(0, ranks[None])[0])
    low, high = bounds
    margin = torch.where(high > low, RANGE_MARGIN * (high - low), math.inf)  # admits a rare flag
    return (low - margin).nan_to_num(-math.inf), (high + margin).nan_to_num(math.inf)


def _compute_moments(groups: Tensor) -> tuple[Tensor, Tensor]:
    mean = groups.nanmean((0, 2), dtype=torch.float64)
    squares = (groups - mean.float()[:, None]).double().square_()
    return mean.nan_to_num(), squares.nanmean((0, 2)).sqrt().nan_to_num()


def _has_mixed_scales(rows: Tensor) -> bool:
    """Whether the columns of (N, L) are different quantities, not samples of one signal."""
    rows = rows.clamp(*_compute_robust_range(rows[..., None]))
    std, difference_std = (_compute_moments(x[..., None])[1] for x in (rows, rows.diff()))
    # The tail of a narrow peak varies in few examples, and says nothing about scale.
    is_dense = ((rows - rows.nanmedian(0).values).abs().nanmedian(0).values > 0.2 * std) & (std > 0)
    if len(rows) < 4 or is_dense.sum() < 2:
        return False
    jumps = rows.diff().double().square().nanmean(0).nan_to_num().sqrt()
    smaller, larger = torch.stack([std[1:], std[:-1]]).aminmax(dim=0)
    is_abrupt = ((jumps > 10 * larger) | (larger > 10 * smaller))[is_dense[1:] & is_dense[:-1]]
    is_rough = difference_std.square().sum() > 0.5 * std.square().sum()
    return bool(is_abrupt.any() or (is_rough and std.max() > 4 * std[is_dense].min()))


def _check_image_axes(images: Tensor, name: str) -> None:
    for axis, layout in (1, "NCL"), (2, "NLC"):
        rows = images.movedim(axis, 2).flatten(0, 1)[:: 1 + images.numel() // 2**20]
        if images.shape[axis] <= 32 < images.shape[3 - axis] and _has_mixed_scales(rows):
            raise GonError(f"{name} could be 1-D signals or images; pass --layout {layout} or NHW")


def _find_sentinel(groups: Tensor) -> float | None:
    """A repeated, isolated extreme such as -9999, which may be too common for an outlier."""
    for sign in (-1, 1):
        values = sign * groups.transpose(0, 1).flatten(1)
        peak = values.nan_to_num(-math.inf).amax(1)
        is_rest = values < peak[:, None]
        second = values.where(is_rest, -math.inf).amax(1)
        width = second - values.where(is_rest, math.inf).amin(1)
        repeats = ((values == peak[:, None]).sum(1) > 1) & (is_rest.sum(1) >= 10) & (peak != 0)
        if len(sentinels := peak[repeats & (width > 0) & (peak - second > 10 * width)]):
            return sign * float(sentinels[0])
    return None


def _compute_scales(*moments_and_range: np.ndarray) -> tuple[Scales, Scales, Scales, Scales]:
    """The range is rounded outward, so that the model file stores no example's value."""
    mean, std, low, high = moments_and_range
    low, high = (np.where(low <= high, bound, 0) for bound in (low, high))
    width = np.where(high > low, high - low, np.maximum(1, abs(low)))
    step = 10 ** (np.floor(np.log10(width)) - 1)
    spread = np.maximum(std / TARGET_STD, np.maximum(high - mean, mean - low) / MAX_NORMALIZED)
    spread = np.where(std > 0, spread, width)
    low, high = np.floor(low / step) * step, np.ceil((low + width) / step) * step
    return _to_scales(mean), _to_scales(spread), _to_scales(low), _to_scales(high)


def _to_scales(values: np.ndarray) -> Scales:
    return values.item() if values.size == 1 else tuple(values.tolist())
