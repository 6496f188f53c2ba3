"""The statistics of an input, and the anomaly score that combines them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from gon.applications.anomalies.filters import EPSILON, MatchedFilterBank
from gon.data import SignalDataset
from gon.data.framing import pad_replicate, undo_framing
from gon.data.tiles import list_tile_slices
from gon.model import BaseGON
from gon.utils.coordinates import resample
from gon.utils.errors import GonError, format_option
from gon.utils.messages import log_message, track_progress

# The statistics are the peak of each filter, and then one for each other reason.
REASONS = "spot,shape,too high,too low,too varied,too plain,too rough,too plain".split(",")
MOMENT_PENALTY = 2.5  # each statistic adds false positives, and moments rarely detect a defect
MAX_VALUE = 1e4  # in the decoder's units; an overflow would give NaN, which passes
QUANTILE_COUNT, CHUNK_VALUES = 1001, 2**18


@dataclass(frozen=True)
class AnomalyResult:
    """The result of `GON.anomalies`, in the order of its inputs.

    Attributes:
        scores: (N,). Normal inputs score about 0 to 1, and anomalies higher.
        unusual: (N,), true where the score is above `threshold`.
        maps: (N, 1, *size), or a list of (1, *size) for inputs of several sizes. 1 is about the
            maximum in a typical normal input.
        reasons: Each score's main cause: spot (see the map), shape, too high, too low,
            too varied, too plain or too rough.
        names: Each input's name.
        threshold: The highest score that passes.
    """

    scores: Tensor
    unusual: Tensor
    maps: Any
    reasons: list[str]
    names: list[str]
    threshold: float

    def format_verdict(self, index: int) -> str:
        return f"unusual: {self.reasons[index]}" if self.unusual[index] else "passes"

    def format_summary(self) -> str:
        count = f"{int(self.unusual.sum()):,}" if self.unusual.any() else "None"
        return f"{count} unusual of {len(self.names):,} (a score above {self.threshold:.2f})"


@dataclass
class DetectorSizes:
    rank: int
    cluster_count: int = 1
    example_count: int = 0  # that calibrated the threshold


class Detector(nn.Module):
    """Decodes a code too short to reproduce a defect: the latent's leading principal components."""

    def __init__(self, model: BaseGON, sizes: DetectorSizes) -> None:
        super().__init__()
        self.sizes, self.filters = sizes, MatchedFilterBank(model.config.shape)
        rank, count = sizes.rank, self.filters.count + len(REASONS) - 1
        self.mean = nn.Buffer(torch.zeros(model.layout.dim))
        self.axes = nn.Buffer(torch.zeros(rank, model.layout.dim))
        self.blank_code = nn.Buffer(torch.zeros(rank))  # at the lower bound of the data's range
        self.cluster_means = nn.Buffer(torch.zeros(sizes.cluster_count, rank))  # of directions
        self.cluster_whitenings = nn.Buffer(torch.zeros(sizes.cluster_count, rank, rank))
        self.centers = nn.Buffer(torch.zeros(count))  # each statistic's median on normal examples
        self.spreads = nn.Buffer(torch.ones(count))  # from there to the 0.9 quantile
        self.quantiles = nn.Buffer(torch.zeros(QUANTILE_COUNT))  # of normal examples' scores

    def compute_residuals(self, model: BaseGON, batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The residuals, the levels that `filters` takes, and the latents."""
        latents = model.encode_batch(batch)
        outputs = model.render(self.mean + (latents - self.mean) @ self.axes.T @ self.axes)
        residuals = (model.standardise(batch) - model.standardise(outputs)).nan_to_num_()
        levels = model.scaling.to_unit_range(torch.stack([batch.to(outputs), outputs]))
        return residuals, levels.clamp_(0, 1).nan_to_num_(), latents

    def compute_directions(self, latents: Tensor) -> Tensor:
        """Normalize the codes; otherwise the faintest signals would be the most likely."""
        offsets = (latents - self.mean) @ self.axes.T - self.blank_code
        return normalize(offsets, eps=0.01 * float(self.blank_code.norm()) + 1e-12)

    def forward(self, model: BaseGON, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, statistics) and the (N, 1, *size) maps of a batch of the model's size."""
        targets = model.standardise(batch).clamp(-MAX_VALUE, MAX_VALUE)
        batch = model.scaling.denormalize(targets)
        residuals, levels, latents = self.compute_residuals(model, batch)
        maps = torch.cat([*self.filters(residuals, levels)], 1)
        peaks = (maps.flatten(2).amax(2) + EPSILON).log()
        offsets = self.compute_directions(latents) - self.cluster_means[:, None]
        shape = -((offsets @ self.cluster_whitenings.mT).square().sum(2) / -2).logsumexp(0)
        level = targets.flatten(1).nanmean(1).nan_to_num()
        variance = (targets.flatten(1) - level[:, None]).square().nanmean(1).nan_to_num()
        contrast = (variance.sqrt() + EPSILON).log()
        error = (residuals.flatten(1).abs().mean(1) + EPSILON).log()
        statistics = [peaks, shape, level, -level, contrast, -contrast, error, -error]
        maps = (maps.movedim(1, -1) / self.centers[: maps.shape[1]].exp()).amax(-1)
        return torch.column_stack(statistics), maps[:, None]

    def iter_inputs(self, model: BaseGON, signals: SignalDataset) -> Iterator[tuple[Tensor, ...]]:
        """`forward` for each input, of any size. A native model takes the maximum over tiles."""
        tile_size = model.config.size
        for subset in map(signals.subset, track_progress([*signals.iter_slices()], "Scoring")):
            size = model.resolution.get_decode_size(subset.shape[1:], tile_size)
            count = min(256, max(1, CHUNK_VALUES // signals.channels // math.prod(size)))
            for start in range(0, len(subset), count):
                batch = subset.resize(size).take(slice(start, start + count))
                batch, statistics = pad_replicate(batch, tile_size), []
                maps = model.new_zeros(len(batch), 1, *batch.shape[2:])
                for tile in list_tile_slices(batch.shape[2:], tile_size):
                    with model.disable_grad():
                        tile_statistics, tile_maps = self(model, batch[:, :, *tile])
                    statistics.append(tile_statistics)
                    maps[:, :, *tile] = maps[:, :, *tile].maximum(tile_maps)
                resize_maps = partial(resample, maps[:, :, *map(slice, size)])
                maps = undo_framing(resize_maps, subset.shape[1:], tile_size, signals.framing)
                yield from zip(torch.stack(statistics).amax(0), maps)

    def detect(
        self, model: BaseGON, signals: SignalDataset, false_alarms: float, keep_maps: bool = False
    ) -> AnomalyResult:
        threshold = self.get_threshold(false_alarms)
        maps: Any = [None] * len(signals)
        if keep_maps and len(signals.sizes) == 1:
            maps = model.new_zeros(len(signals), 1, *signals.shape[1:])
        statistics = model.new_zeros(len(signals), len(self.centers))
        for row, (row_statistics, row_map) in enumerate(self.iter_inputs(model, signals)):
            statistics[row], maps[row] = row_statistics, row_map if keep_maps else None
        signals.check_color_preserved()  # a grayscale model would pass any color defect
        scores, causes = self.compute_scores(statistics)
        reasons = [REASONS[index] for index in causes.tolist()]
        return AnomalyResult(scores, scores > threshold, maps, reasons, signals.names, threshold)

    def compute_scores(self, statistics: Tensor) -> tuple[Tensor, Tensor]:
        """A soft maximum of the standardized `statistics`, and its cause's index in REASONS."""
        standardized, count = (statistics - self.centers) / self.spreads, self.filters.count
        peaks, shape, moments = standardized.tensor_split([count, count + 1], 1)
        spot = ((2 * peaks).logsumexp(1, True) - math.log(count)) / 2
        shape = shape.asinh() / math.asinh(1)  # its tail is heavy, and the others are logarithms
        # The code describes most of a small signal, and little of a large one.
        balance = min(1.5, max(-1.5, math.log2(2048 / math.prod(self.filters.size))))
        spot, shape = spot - max(0, balance), shape - max(0, -balance)
        terms = torch.cat([spot, shape, moments - MOMENT_PENALTY], 1)
        return (2 * terms).logsumexp(1) / 2, terms.argmax(1)

    def get_threshold(self, false_alarms: float) -> float:
        """The score that a fraction `false_alarms` of new normal inputs exceeds."""
        count, option = self.sizes.example_count, format_option("false_alarms")
        if not 0 < false_alarms < 1:
            raise GonError(f"{option} must be a fraction between 0 and 1, not {false_alarms}")
        # A new score is equally likely to lie in any of the count + 1 intervals between the known.
        rank = false_alarms * (count + 1)
        if rank < 1:  # beyond the highest, assume an exponential tail
            log_message(
                f"Too few normal examples ({count:,}) for {option} {false_alarms:g}, so the "
                "threshold is extrapolated. Give more with --normal or gon.calibrate"
            )
            return float(self.quantiles[-1]) - math.log(rank)
        fraction = max(0, count - rank) / max(1, count - 1)
        return float(self.quantiles[round(fraction * (QUANTILE_COUNT - 1))])
