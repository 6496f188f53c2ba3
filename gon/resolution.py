"""How a model handles inputs of any size: by resizing them, or natively, in tiles."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from gon.data import SignalDataset
from gon.data.framing import pad_replicate
from gon.data.tiles import split_into_tiles
from gon.decoders import Decoder
from gon.latents import Layout
from gon.utils.errors import GonError, format_option

TILE_POINTS, BACKWARD_TILE_POINTS = 2**20, 2**17

Size = tuple[int, ...]
EncodeTile = Callable[[Tensor, Layout], Tensor]
DecodeTile = Callable[[Tensor, Size], Tensor]


class FixedResolution:
    """Inputs are resized to the model's size, so all latents have the same length."""

    def __init__(self, decoder: Decoder) -> None:
        self.layout = decoder.layout

    def get_decode_size(self, input_size: Size, output_size: Size) -> Size:
        """The size at which to decode the latent of an input, on the way to `output_size`."""
        return output_size

    def get_layout(self, input_size: Sequence[int]) -> Layout:
        """The layout of the latent of an input."""
        return self.layout.for_size(self.get_decode_size(tuple(input_size), self.layout.size))

    def resize_for_encoder(self, signals: SignalDataset) -> SignalDataset:
        return signals.limit_size(self.layout.size)

    def resize_for_prior(self, signals: SignalDataset) -> SignalDataset:
        """Bring `signals` to exactly the training size."""
        return signals.resize(self.layout.size)

    def encode(self, encode_tile: EncodeTile, batch: Tensor, has_backward: bool) -> Tensor:
        return encode_tile(batch, self.layout)

    def decode(self, decode_tile: DecodeTile, latents: Tensor, size: Size) -> Tensor:
        return decode_tile(self.layout.check_latents(latents), size)


class NativeResolution(FixedResolution):
    """Inputs keep their size, and their latents have as many cells as that takes.

    Each tile includes a margin of all cells that affect it, so tiling does not change the result.
    """

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.decode_margin = decoder.receptive_radius
        self.encode_margin = self.decode_margin * (2 * decoder.config.inner_steps - 1)
        if self.layout.padded_size != self.layout.size:
            raise GonError(
                f"{format_option('native')} needs a --grid that divides the training size"
            )

    def get_decode_size(self, input_size: Size, output_size: Size) -> Size:
        return input_size

    def resize_for_encoder(self, signals: SignalDataset) -> SignalDataset:
        return signals

    def resize_for_prior(self, signals: SignalDataset) -> SignalDataset:
        size = self.layout.size
        return signals if signals.sizes == [size] else split_into_tiles(signals, size)[0]

    def encode(self, encode_tile: EncodeTile, batch: Tensor, has_backward: bool) -> Tensor:
        layout, cells = self.get_layout(batch.shape[2:]), None
        max_points = BACKWARD_TILE_POINTS if has_backward else TILE_POINTS
        for tile in iter_tiles(layout, self.encode_margin, max_points):
            crop = batch[:, :, *self._to_points(tile.outer)]
            tile_layout = self.layout.for_size(crop.shape[2:])
            latents = encode_tile(pad_replicate(crop, tile_layout.size), tile_layout)
            if cells is None:
                cells = latents.new_empty(len(batch), *layout.grid, layout.cell_dim)
            cells[:, *tile.inner] = tile_layout.split(latents)[1][:, *tile.inner_in_outer]
        assert cells is not None
        return cells.flatten(1)

    def decode(self, decode_tile: DecodeTile, latents: Tensor, size: Size) -> Tensor:
        layout, signals = self.get_layout(size), None
        if latents.shape[1:] == (self.layout.dim,) != (layout.dim,):  # such as the prior's samples
            return decode_tile(latents, size)
        if latents.shape[1:] != (layout.dim,):
            raise GonError(
                f"a native model needs the {format_option('size')} of the encoded signals"
            )
        for tile in iter_tiles(layout, self.decode_margin, TILE_POINTS):
            cells = layout.split(latents)[1][:, *tile.outer]
            output = decode_tile(cells, self.layout.for_latents(cells).size)
            if signals is None:
                signals = output.new_empty(*output.shape[:2], *size)
            target = signals[:, :, *self._to_points(tile.inner)]
            output = output[:, :, *self._to_points(tile.inner_in_outer)]
            target[:] = output[:, :, *map(slice, target.shape[2:])]
        assert signals is not None
        return signals

    def _to_points(self, cells: Sequence[slice]) -> list[slice]:
        return [slice(s.start * n, s.stop * n) for s, n in zip(cells, self.layout.cell_size)]


class Tile(NamedTuple):
    """Slices of the grid along each axis."""

    outer: Sequence[slice]  # with the margin
    inner: Sequence[slice]
    inner_in_outer: Sequence[slice]


def iter_tiles(layout: Layout, margin: int, max_points: int = TILE_POINTS) -> Iterator[Tile]:
    def split_axis(cell_count: int, cell_length: int) -> Iterator[tuple[slice, slice, slice]]:
        max_cells = max(1, int(max_points ** (1 / len(layout.grid)) / cell_length))
        step = math.ceil(cell_count / math.ceil(cell_count / max_cells))
        for start in range(0, cell_count, step):
            first, end = max(0, start - margin), min(cell_count, start + step)
            outer = slice(first, min(cell_count, end + margin))
            yield outer, slice(start, end), slice(start - first, end - first)

    for axes in itertools.product(*map(split_axis, layout.grid, layout.cell_size)):
        yield Tile(*zip(*axes))
