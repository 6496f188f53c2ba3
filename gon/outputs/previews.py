"""Previews: images as a grid of tiles, volumes as slices, and 1-D signals as plots."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from gon.config import ModelConfig, Reading, SignalConfig
from gon.data import SignalDataset, read
from gon.data.framing import crop_or_pad, resolve_size
from gon.data.gaps import resample_with_gaps
from gon.data.scaling import Scaling
from gon.utils.errors import MAX_OUTPUT_POINTS, GonError, check_count

MIN_TILE_LENGTH, MIN_GRID_LENGTH, MAX_ZOOMED_HEIGHT = 84, 256, 2048  # pixels
GUTTER, GUTTER_LEVEL = 2, 200
MAX_PREVIEW_LENGTH, SLICES, MAX_PLOTS = 512, 4, 1024

Config = ModelConfig | SignalConfig


def show(images: Any, columns: int | None = None, layout: str | None = None) -> Image.Image:
    """Render (N, C, *size) signals, or anything that `gon.train` takes, as one PIL image.

    1-D signals are plotted, and volumes are sliced. Values in or near [0, 1] are shown on that
    scale, and any others from their minimum to their maximum. `layout` names an array's axes, such
    as CHW for one color image.

    Example:
        >>> gon.show(model.sample(8), columns=4).size
        (342, 170)
    """
    check_count("columns", 1 if columns is None else columns)
    if isinstance(images, list) and {isinstance(x, Tensor) and x.ndim for x in images} == {3}:
        images = stack_padded(images)  # `reconstruct` returns a list if the sizes differ
    shape: Any = () if isinstance(images, SignalDataset) else getattr(images, "shape", ())
    if len(shape) == 3 and shape[1] > 4 and 3 in (shape[0], shape[2]):
        layout = layout or ("CHW" if shape[0] == 3 else "HWC")
    signals = read(images, Reading(layout=layout or ("L" if len(shape) == 1 else None), gaps=True))
    check_drawable(len(signals), signals.shape[1:])
    observed = (values := signals.take())[~values.isnan()]
    low, high = map(float, observed.aminmax()) if len(observed) else (0.0, 1.0)
    if -0.5 < low <= high < 1.5 and (high > 0.5 or low == high):
        low, high = 0.0, 1.0
    config = ModelConfig(signals.shape, low=low, high=max(high, low + 1e-30))
    return make_image_grid(values, config, columns)


def make_image_grid(
    signals: Tensor, config: Config, columns: int | None = None, zoom: bool = True, **plotting: Any
) -> Image.Image:
    """Render (N, C, *size) `signals`. `zoom` enlarges small images by an integer factor."""
    check_drawable(len(signals), signals.shape[2:])
    if signals.ndim > 3:
        return arrange_tiles(to_tiles(signals, config), columns, zoom)
    from gon.outputs.plots import plot  # matplotlib is slow to import

    return plot([signals], config, columns and min(columns, 8), **plotting)


def make_comparison_grid(
    versions: Sequence[Any], config: Config, names: Sequence[str] = (), zoom: bool = True
) -> Image.Image:
    """Render each example's versions side by side. A version is (N, C, *size), or a list."""
    versions = [stack_padded(x) if isinstance(x, list) else x for x in versions]
    check_drawable(len(versions[-1]), versions[-1].shape[2:])
    if versions[0].ndim == 3:
        from gon.outputs.plots import plot

        return plot(versions, config, None, names, legend=("input", "model"))
    tiles = [to_tiles(version, config) for version in versions]
    count, _, height, width = tiles[-1].shape
    tiles = [interpolate(version, (height, width), mode="nearest-exact") for version in tiles]
    group_count = max(1, round(math.sqrt(1.5 * count * height / (width * len(versions)))))
    return arrange_tiles(torch.stack(tiles, 1).flatten(0, 1), len(versions) * group_count, zoom)


def stack_padded(signals: Sequence[Tensor]) -> Tensor:
    """Stack (C, *size) signals of several sizes, keeping their aspect ratios. Padding is NaN."""
    if len({signal.shape for signal in signals}) == 1:
        return torch.stack(list(signals))
    length = max(max(signal.shape[1:]) for signal in signals)
    resized = [resample_with_gaps(x[None], resolve_size(length, x.shape[1:])) for x in signals]
    size = [max(lengths) for lengths in zip(*(batch.shape[2:] for batch in resized))]
    return torch.cat([crop_or_pad(batch, size) for batch in resized])


def to_tiles(signals: Tensor, config: Config) -> Tensor:
    """Map images or volumes from the data's range to uint8 (N, 1 or 3, H, W). NaN is gray."""
    tiles = Scaling(config).to_unit_range(signals.detach().cpu().float()).clamp_(0, 1)
    if tiles.ndim == 5:
        count = min(SLICES, depth := tiles.shape[2])
        indices = (2 * torch.arange(count) + 1) * depth // (2 * count)
        tiles = rearrange(tiles[:, :, indices], "n c d h w -> n c h (d w)")
    if tiles.shape[1] not in (1, 3):
        tiles = rearrange(tiles, "n c h w -> n 1 (c h) w")
    return tiles.nan_to_num_(0.5).mul_(255).round_().byte()


def arrange_tiles(tiles: Tensor, columns: int | None = None, zoom: bool = True) -> Image.Image:
    count, _, height, width = tiles.shape
    columns = min(count, columns or math.ceil(math.sqrt(count * height / width)))
    rows, length = math.ceil(count / columns), min(max(height, width), 2 * min(height, width))
    scale = max(MIN_TILE_LENGTH / length, MIN_GRID_LENGTH / max(rows * height, columns * width))
    factor = max(1, min(math.ceil(scale), MAX_ZOOMED_HEIGHT // (rows * height))) if zoom else 1
    check_drawable(count, (factor * height, factor * width))
    tiles = tiles.repeat_interleave(factor, 2).repeat_interleave(factor, 3)
    tiles = pad(tiles, [0, GUTTER, 0, GUTTER, 0, 0, 0, rows * columns - count], value=GUTTER_LEVEL)
    grid = rearrange(tiles, "(y x) c h w -> c (y h) (x w)", x=columns)
    return to_pil_image(grid[:, :-GUTTER, :-GUTTER])


def check_drawable(count: int, size: Sequence[int]) -> None:
    if (len(size) == 1 and count > MAX_PLOTS) or count * math.prod(size[-2:]) > MAX_OUTPUT_POINTS:
        raise GonError(
            f"the preview exceeds the limit of {MAX_PLOTS:,} plots or {MAX_OUTPUT_POINTS:,} "
            "pixels; lower --count, --steps or --size, or write an .npy file"
        )


def to_pil_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
