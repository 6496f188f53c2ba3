"""Entropy coding of latents: the rate model, its fixed-point form, and the range coder.

A cell depends only on its earlier neighbors, so a diagonal wavefront of every signal in a block
is coded at a time, group by group. A coefficient is coded as one of 49 bins around its mean, and
a uniform offset if the bin is wider than 1. Outside the bins, it is an escape and a float32.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn.functional import linear, pad, relu

from gon.utils.cache import get_cached
from gon.utils.errors import GonError, require_extra

CHUNK_VALUES = 2**15  # predicted at a time when encoding, which stay in cache
# The rest are part of the file format.
BLOCK_CELLS = 2**15  # signals join a block until it has this many
SEGMENT_CELLS = 256  # a 1-D signal's context restarts, so that its segments decode in parallel
BIN_RADIUS, ESCAPE, MAX_MEAN = 24, 49, 2**23
SCALE_COUNT, SCALES_PER_OCTAVE, LOG_SCALE_STEP = 29, 5, 0.13862943611198905  # ln(2) / 5
MEAN_STEPS, TAIL_COUNT = 32, 11  # positions of the mean in its bin; integer tail logits
TOTAL_COUNT = 2**22  # of a frequency table, which float32 then sums exactly
GROUPS, LAYERS, MAX_CONTEXT_VALUE = 6, 2, 512
LOG_SCALE_BOUNDS, TAIL_LOGIT_BOUNDS, TAIL_WIDTH = (-3.5, 4.5), (-7, 3), 3
# Fixed-point sums have under 2^15 terms, each at most 2^22 times 2^16 steps: within 2^53.
ONE, MAX_ACTIVATION, WEIGHT_STEP, MAX_WEIGHT = 2.0**10, 2.0**20, 2.0**-12, 16


class RateModel(nn.Module):
    """A masked network (Germain et al., 2015) that predicts a mixture of two logistics.

    They share a mean, and the wider is the tail. The context is the adjacent cells that are
    earlier in raster order, and the earlier groups of the coefficient's own cell. Each hidden unit
    belongs to a group too, so that decoding computes it only once.
    """

    def __init__(self, cell_dim: int, axis_count: int, width: int) -> None:
        super().__init__()
        # The first coefficients are the most informative about the rest, so their groups are small.
        self.bounds = sorted({-(-cell_dim * i**3 // GROUPS**3) for i in range(GROUPS + 1)})
        self.unit_bounds = [width * i // (len(self.bounds) - 1) for i in range(len(self.bounds))]
        neighbor_count = 3**axis_count // 2
        self.face_indices = sorted(neighbor_count - 3**axis for axis in range(axis_count))
        self.neighbor_projection = nn.Linear(neighbor_count * (2 * cell_dim + 1), width)
        self.cell_projection = nn.Linear(2 * cell_dim, width, bias=False)
        self.hidden: Any = nn.ModuleList(nn.Linear(width, width) for _ in range(LAYERS))
        self.output = nn.Linear(width, 3 * cell_dim)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        # 1 for a coefficient that resembles its neighbors', such as a cell's brightness.
        self.neighbor_gain = nn.Buffer(torch.zeros(cell_dim))
        self.mean_scale = nn.Buffer(torch.ones(cell_dim))
        self.log_scale_bias = nn.Buffer(torch.zeros(cell_dim))
        group_sizes = torch.tensor([self.unit_bounds, self.bounds], device="cpu").diff()
        units, groups = map(torch.repeat_interleave, group_sizes)  # the group index of each
        self.cell_mask = nn.Buffer(units[:, None] > groups.repeat_interleave(2))
        self.hidden_mask = nn.Buffer(units[:, None] >= units)
        self.output_mask = nn.Buffer(groups.repeat_interleave(3)[:, None] >= units)

    def initialize(self, cells: Tensor) -> None:
        """Set the buffers from the (N, *grid, cell_dim) latents of training examples."""
        magnitudes = cells.flatten(0, -2).abs().mean(0)
        self.neighbor_gain.copy_(cells.diff(dim=-2).flatten(0, -2).abs().mean(0) < 0.9 * magnitudes)
        self.mean_scale.copy_((magnitudes / 2).clamp_min(0.3))
        self.log_scale_bias.copy_((magnitudes / 2).clamp_min(0.05).log())

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, log-scale and tail logit of each of (N, *grid, cell_dim) coefficients."""
        neighbors = stack_causal_neighbors(pad(cells, [0, 1], value=1))
        faces: Any = sum(neighbors[..., index, :] for index in self.face_indices)
        baseline = (faces[..., :-1] / faces[..., -1:].clamp_min(1)).round() * self.neighbor_gain
        exists = neighbors[..., -1:]
        features = _compute_features(neighbors[..., :-1] - baseline[..., None, :]) * exists
        context = self.neighbor_projection(torch.cat([features, exists], -1).flatten(-2))
        cell_weight = self.cell_projection.weight * self.cell_mask
        units = relu(context + linear(_compute_features(cells - baseline), cell_weight))
        for layer in self.hidden:
            units = units + relu(linear(units, layer.weight * self.hidden_mask, layer.bias))
        output = linear(units, self.output.weight * self.output_mask, self.output.bias)
        means, scales, tails = output.to(cells.dtype).unflatten(-1, (-1, 3)).unbind(-1)
        return (
            baseline + means * self.mean_scale,
            (2 * scales + self.log_scale_bias).clamp(*LOG_SCALE_BOUNDS),
            (2 * tails - 2).clamp(*TAIL_LOGIT_BOUNDS),
        )

    def compute_nats(self, cells: Tensor) -> Tensor:
        """The code length of each coefficient."""
        means, log_scales, tail_logits = self(cells)
        distances, precisions = (cells - means).abs(), (-log_scales).exp()
        narrow, wide = (
            ((0.5 - distances) * precision).sigmoid() - ((-0.5 - distances) * precision).sigmoid()
            for precision in (precisions, precisions / TAIL_WIDTH)
        )
        return -(narrow.lerp(wide, tail_logits.sigmoid()) + 1 / TOTAL_COUNT).log()


class FixedPointRateModel:
    """`RateModel` in arithmetic that gives the same bits on every machine.

    A matrix product may add its terms in any order, so its inputs are integers and its weights
    multiples of 2^-12, small enough that float64 holds every partial sum exactly. Everything else
    is a single, correctly rounded IEEE operation.
    """

    def __init__(self, rate: RateModel) -> None:
        self.bounds, self.unit_bounds, self.faces = rate.bounds, rate.unit_bounds, rate.face_indices
        buffers = torch.stack([rate.neighbor_gain, rate.mean_scale, rate.log_scale_bias])
        self.neighbor_gain, self.mean_scale, self.log_scale_bias = buffers.float().cpu().numpy()
        self.neighbor_weight = _quantize(rate.neighbor_projection.weight).T
        self.cell_weight = _quantize(rate.cell_projection.weight * rate.cell_mask)
        self.weights = [_quantize(layer.weight * rate.hidden_mask) for layer in rate.hidden]
        self.weights.append(_quantize(rate.output.weight * rate.output_mask))
        layers = rate.neighbor_projection, *rate.hidden, rate.output
        self.neighbor_bias, *self.biases = (ONE * _quantize(layer.bias) for layer in layers)
        integers = torch.from_numpy(np.arange(-MAX_CONTEXT_VALUE, MAX_CONTEXT_VALUE + 1.0))
        self.feature_table = np.rint(ONE * _compute_features(integers[:, None]).numpy())

    def get_features(self, values: ndarray) -> ndarray:
        rows = values.clip(-MAX_CONTEXT_VALUE, MAX_CONTEXT_VALUE).astype(int) + MAX_CONTEXT_VALUE
        return self.feature_table.take(rows, 0).reshape(*rows.shape[:-1], 2 * rows.shape[-1])

    def compute_context(self, neighbors: ndarray, exists: ndarray) -> tuple[ndarray, ...]:
        """The state of `predict`, from (cells, neighbors, cell_dim) values, padded with 0."""
        total = sum(neighbors[:, index].astype(np.float64) for index in self.faces)
        count = np.maximum(1, exists[:, self.faces].sum(1, keepdims=True))
        baseline = np.rint(total / count) * self.neighbor_gain
        features = self.get_features((neighbors - baseline[:, None]) * exists[..., None])
        inputs = np.concat([features, ONE * exists[..., None]], -1).reshape(len(baseline), -1)
        context = inputs @ self.neighbor_weight + self.neighbor_bias
        return baseline, context, np.empty((len(self.weights), *context.shape))

    def predict(self, state: tuple, cells: ndarray, start: int, stop: int) -> tuple:
        """`RateModel.forward` for the groups from `start` to `stop`, after all earlier groups."""
        (baseline, context, layers), known = state, self.bounds[stop - 1]
        units = slice(self.unit_bounds[start], self.unit_bounds[stop])
        features = self.get_features(cells[:, :known] - baseline[:, :known])
        layers = layers[:, :, : units.stop]
        sums = context[:, units] + features @ self.cell_weight[units, : 2 * known].T
        layers[0, :, units] = np.rint(sums.clip(0, MAX_ACTIVATION))
        for inputs, outputs, weight, bias in zip(layers, layers[1:], self.weights, self.biases):
            sums = inputs @ weight[units, : units.stop].T + bias[units]
            outputs[:, units] = inputs[:, units] + np.rint(sums.clip(0, MAX_ACTIVATION))
        columns = slice(self.bounds[start], self.bounds[stop])
        rows = slice(3 * columns.start, 3 * columns.stop)
        output = (layers[-1] @ self.weights[-1][rows, : units.stop].T + self.biases[-1][rows]) / ONE
        return (
            baseline[:, columns] + output[:, 0::3] * self.mean_scale[columns],
            (2 * output[:, 1::3] + self.log_scale_bias[columns]).clip(*LOG_SCALE_BOUNDS),
            (2 * output[:, 2::3] - 2).clip(*TAIL_LOGIT_BOUNDS),
        )


def stack_causal_neighbors(cells: Tensor) -> Tensor:
    """(N, *grid, D) to each cell's earlier neighbors, (N, *grid, neighbors, D), padded with 0."""
    windows = pad(cells, [0, 0] + [1, 1] * (axis_count := cells.ndim - 2))
    for axis in range(axis_count):
        windows = windows.unfold(1 + axis, 3, 1)
    return windows.flatten(-axis_count)[..., : 3**axis_count // 2].transpose(-1, -2)


def _compute_features(values: Tensor) -> Tensor:
    """A value predicts the mean, and its magnitude the scale."""
    values = values.clamp(-MAX_CONTEXT_VALUE, MAX_CONTEXT_VALUE)
    return torch.stack([values / 4, values.abs().sqrt()], -1).flatten(-2)


def _quantize(weight: Tensor) -> ndarray:
    values = weight.detach().float().cpu().double().numpy().clip(-MAX_WEIGHT, MAX_WEIGHT)
    return np.rint(values / WEIGHT_STEP) * WEIGHT_STEP


class Block(NamedTuple):
    """Cells are indexed from 1, in raster order. Cell 0 is the zero padding."""

    cell_counts: list[int]  # of each signal
    neighbors: ndarray  # (1 + cells, neighbors)
    streams: ndarray  # (1 + cells,) stream indices
    wavefronts: list[ndarray]

    def compute_checksums(self, cells: ndarray) -> ndarray:
        chunks = (cells[1:][rows] for _, rows in _group_by_stream(self.streams[1:]))
        return np.array([zlib.crc32(np.asarray(chunk, "<f4").data) for chunk in chunks], "<u4")


class RangeCoder:
    """Codes several streams in lockstep. `streams` holds each row's, in ascending order."""

    def __init__(self, data: Sequence[bytes] = (), count: int = 0) -> None:
        with require_extra("codec"):
            from constriction import stream
        words = (np.frombuffer(item, "<u4").astype(np.uint32) for item in data)
        self.decoders = [*map(stream.queue.RangeDecoder, words)]
        self.encoders = [stream.queue.RangeEncoder() for _ in range(count)]
        self.categorical = stream.model.Categorical(perfect=False)
        self.uniform = stream.model.Uniform()

    def encode_values(self, values: ndarray, bins: Iterable[ndarray], streams: ndarray) -> None:
        starts, widths, tables = map(ndarray.ravel, bins)
        values, streams = values.ravel(), streams.repeat(len(values[0]))
        indices = np.floor((values - starts) / widths)
        is_escaped = np.abs(indices) > BIN_RADIUS
        symbols = np.where(is_escaped, ESCAPE, indices + BIN_RADIUS)
        self._encode(symbols, self.categorical, get_tables().take(tables, 0), streams)
        if (is_wide := (widths > 1) & ~is_escaped).any():
            offsets = (values - starts - indices * widths)[is_wide]
            self._encode(offsets, self.uniform, widths[is_wide], streams[is_wide])
        if is_escaped.any():
            self.encode_words(values[is_escaped].astype("<f4"), streams[is_escaped])

    def decode_values(self, bins: Sequence[ndarray], streams: ndarray) -> ndarray:
        starts, widths, tables = map(ndarray.ravel, bins)
        streams = streams.repeat(bins[0].shape[1])
        symbols = self._decode(self.categorical, get_tables().take(tables, 0), streams)
        values, is_escaped = starts + (symbols - BIN_RADIUS) * widths, symbols == ESCAPE
        if (is_wide := (widths > 1) & ~is_escaped).any():
            values[is_wide] += self._decode(self.uniform, widths[is_wide], streams[is_wide])
        if is_escaped.any():
            values[is_escaped] = np.asarray_chkfinite(self.decode_words("<f4", streams[is_escaped]))
        return values.reshape(bins[0].shape)

    def encode_words(self, words: ndarray, streams: ndarray) -> None:
        sizes = np.full(4 * len(streams), 256, np.int32)
        self._encode(words.view(np.uint8), self.uniform, sizes, streams.repeat(4))

    def decode_words(self, dtype: str, streams: ndarray) -> ndarray:
        sizes = np.full(4 * len(streams), 256, np.int32)
        return self._decode(self.uniform, sizes, streams.repeat(4)).astype(np.uint8).view(dtype)

    def _encode(self, symbols: ndarray, model: Any, parameters: ndarray, streams: ndarray) -> None:
        symbols = symbols.astype(np.int32)
        for index, rows in _group_by_stream(streams):
            self.encoders[index].encode(symbols[rows], model, parameters[rows])

    def _decode(self, model: Any, parameters: ndarray, streams: ndarray) -> ndarray:
        groups = _group_by_stream(streams)
        return np.concat([self.decoders[i].decode(model, parameters[rows]) for i, rows in groups])


def encode_latents(rate: RateModel, grids: Iterable, latents: Iterator, count: int) -> list[bytes]:
    """Code (K,) float32 latents into `count` streams: one in all, or one for each."""
    model = get_cached(rate, lambda: FixedPointRateModel(rate))
    coder, cell_dim = RangeCoder(count=count), model.bounds[-1]
    for block in _iter_blocks(grids, count):
        block_latents = itertools.islice(latents, len(block.cell_counts))
        cells = np.concat([np.zeros(cell_dim, np.float32), *block_latents]).reshape(-1, cell_dim)
        cells += 0  # -0.0 decodes as 0.0, which has another checksum
        chunk_size = 1 + CHUNK_VALUES * len(block.wavefronts) // cells.size
        for wavefronts in itertools.batched(block.wavefronts, chunk_size):
            values = cells[rows := np.concat(wavefronts)]
            state = model.compute_context(cells[block.neighbors[rows]], block.neighbors[rows] > 0)
            bins = compute_bins(*model.predict(state, values, 0, len(model.bounds) - 1))
            for wavefront, end in zip(wavefronts, itertools.accumulate(map(len, wavefronts))):
                for columns in itertools.pairwise(model.bounds):
                    part = slice(end - len(wavefront), end), slice(*columns)
                    part_bins = (array[part] for array in bins)
                    coder.encode_values(values[part], part_bins, block.streams[wavefront])
        coder.encode_words(block.compute_checksums(cells), np.unique(block.streams[1:]))
    return [encoder.get_compressed().astype("<u4").tobytes() for encoder in coder.encoders]


def decode_latents(rate: RateModel, grids: Iterable, data: Sequence[bytes]) -> Iterator[ndarray]:
    """Yield each signal's latent, once its block has matched its checksum."""
    coder, model = RangeCoder(data), get_cached(rate, lambda: FixedPointRateModel(rate))
    for block in _iter_blocks(grids, len(data)):
        cells = np.zeros((len(block.neighbors), model.bounds[-1]), np.float32)
        try:
            for rows in block.wavefronts:
                neighbors, values = block.neighbors[rows], cells[rows]
                state = model.compute_context(cells[neighbors], neighbors > 0)
                for group, columns in enumerate(itertools.pairwise(model.bounds)):
                    bins = compute_bins(*model.predict(state, values, group, group + 1))
                    values[:, slice(*columns)] = coder.decode_values(bins, block.streams[rows])
                cells[rows] = values + 0
            checksums = coder.decode_words("<u4", np.unique(block.streams[1:]))
            if (checksums != block.compute_checksums(cells)).any():
                raise ValueError("checksum mismatch")
        except (AssertionError, ValueError) as error:  # constriction's, for an invalid stream
            raise GonError("it is damaged: it does not decode to the stored latents") from error
        yield from map(np.ravel, np.split(cells[1:], np.cumsum(block.cell_counts)[:-1]))


def compute_bins(means: ndarray, log_scales: ndarray, tail_logits: ndarray) -> tuple[ndarray, ...]:
    """Each coefficient's central bin, as its start and width, and its row of `get_tables`."""
    scales = np.rint((log_scales - LOG_SCALE_BOUNDS[0]) / LOG_SCALE_STEP).astype(np.int32)
    octaves = np.maximum(0, (scales - SCALE_COUNT) // SCALES_PER_OCTAVE + 1)
    widths = np.left_shift(1, octaves)
    starts = np.rint(means := means.clip(-MAX_MEAN, MAX_MEAN) - (widths - 1) / 2)
    positions = np.rint((means - starts) / widths * MEAN_STEPS + MEAN_STEPS // 2)
    rows = ((scales - SCALES_PER_OCTAVE * octaves) * (MEAN_STEPS + 1) + positions) * TAIL_COUNT
    rows += np.rint(tail_logits) - TAIL_LOGIT_BOUNDS[0]
    return starts, widths, rows.astype(np.int32)


@functools.cache
def get_tables() -> ndarray:
    """The frequencies of the bins and the escape, for every scale, mean position and tail."""
    scales = _exp(LOG_SCALE_BOUNDS[0] + LOG_SCALE_STEP * np.arange(SCALE_COUNT))
    means = (np.arange(MEAN_STEPS + 1) / MEAN_STEPS - 0.5)[:, None, None]
    tails = _sigmoid(TAIL_LOGIT_BOUNDS[0] + np.arange(TAIL_COUNT))[:, None]
    edges = (np.arange(-BIN_RADIUS, BIN_RADIUS + 2) - 0.5 - means) / scales[:, None, None, None]
    cdf = (1 - tails) * _sigmoid(edges) + tails * _sigmoid(edges / TAIL_WIDTH)
    masses = np.concat([np.diff(cdf), cdf[..., :1] + (1 - cdf[..., -1:])], -1)
    return (np.floor(TOTAL_COUNT * masses.clip(0)) + 1).astype(np.float32).reshape(-1, ESCAPE + 1)


def _sigmoid(values: ndarray) -> ndarray:
    return 1 / (1 + _exp(-values.clip(-40, 40)))


def _exp(values: ndarray) -> ndarray:
    """By repeated squaring, since the last bit of a library's exp differs between machines."""
    result = 1 + values / 2**24
    for _ in range(24):
        result = result * result
    return result


def _iter_blocks(grids: Iterable[tuple[int, ...]], stream_count: int) -> Iterator[Block]:
    stream_indices, grids = itertools.cycle(range(stream_count)), iter(grids)
    for first_grid in grids:
        block_grids, cell_count = [first_grid], math.prod(first_grid)
        while cell_count < BLOCK_CELLS and (grid := next(grids, ())):
            block_grids.append(grid)
            cell_count += math.prod(grid)
        neighbors, times, start = [], [], 1
        for grid, run in itertools.groupby(block_grids):
            shape = len([*run]), *grid, 1
            indices = torch.arange(start, start := start + math.prod(shape), device="cpu")
            neighbors.append(stack_causal_neighbors(indices.view(shape)).flatten(0, -3))
            # Each axis counts twice the next, so every earlier neighbor has an earlier time.
            positions = np.indices(grid).reshape(len(grid), -1)
            times.append(np.tile(2 ** np.arange(len(grid))[::-1] @ positions, shape[0]))
        time = np.concat(times)
        table = torch.cat([0 * neighbors[0][:1], *neighbors]).numpy()[..., 0]
        if len(grid) == 1:
            time %= SEGMENT_CELLS
            table[1:][time == 0] = 0
        wavefronts = np.split(1 + time.argsort(kind="stable"), np.bincount(time).cumsum()[:-1])
        counts = [*map(math.prod, block_grids)]
        streams = np.repeat([0, *itertools.islice(stream_indices, len(counts))], [1, *counts])
        yield Block(counts, table, streams, [rows for rows in wavefronts if len(rows)])


def _group_by_stream(streams: ndarray) -> Iterable[tuple[int, slice]]:
    if streams[0] == streams[-1]:
        return [(streams[0], slice(None))]
    bounds = [0, *(np.flatnonzero(np.diff(streams)) + 1).tolist(), len(streams)]
    return zip(streams[bounds[:-1]].tolist(), map(slice, bounds, bounds[1:]))
