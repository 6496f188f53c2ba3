"""Anomaly maps drawn over their inputs, on one color scale for all datasets."""

import math
from collections.abc import Iterator

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, interpolate

from gon.applications.anomalies.detector import AnomalyResult, Detector
from gon.data import SignalDataset, resolve_size
from gon.model import BaseGON
from gon.outputs import plots, previews
from gon.utils.errors import escape_control_characters

MIN_HEAT, MAX_HEAT = 1.0, 2.5  # the map values that are transparent, and red
PANEL_LENGTH, CAPTION_HEIGHT, MARGIN = 168, 36, 8  # in pixels


def draw_highest(
    model: BaseGON, detector: Detector, signals: SignalDataset, result: AnomalyResult, count: int
) -> Image.Image:
    """A grid of the heat maps of the `count` highest scores."""
    rows = result.scores.argsort(descending=True, stable=True)[:count].tolist()
    previews.check_drawable(len(rows), (2 * PANEL_LENGTH, PANEL_LENGTH))
    panels = [*iter_panels(model, detector, signals, result, rows, keep_size=False)]
    width, height = (max(lengths) + MARGIN for lengths in zip(*(panel.size for panel in panels)))
    columns = math.ceil(math.sqrt(len(panels)))
    grid = Image.new("RGB", (columns * width, math.ceil(len(panels) / columns) * height), "white")
    for index, panel in enumerate(panels):
        grid.paste(panel, (index % columns * width, index // columns * height))
    legend = f"Maps are clear up to {MIN_HEAT:g}, and red from {MAX_HEAT:g}"
    return _add_caption(grid, f"{result.format_summary()}\n{legend}", "black")


def iter_panels(
    model: BaseGON,
    detector: Detector,
    signals: SignalDataset,
    result: AnomalyResult,
    rows: list[int],
    keep_size: bool,
) -> Iterator[Image.Image]:
    """Each input beside itself under its map. A volume is sliced at the map's peak."""
    for row, (_, values) in zip(rows, detector.iter_inputs(model, signals.subset(rows))):
        signal, name = signals.take([row]), escape_control_characters(result.names[row])
        heat = ((values.nan_to_num().float().cpu() - MIN_HEAT) / (MAX_HEAT - MIN_HEAT)).clamp(0, 1)
        if heat.ndim == 4:
            depth = int(values.nan_to_num().flatten(2).amax(2).argmax())
            signal, heat, name = signal[:, :, depth], heat[:, depth], f"{name}, slice {depth}"
        if heat.ndim == 2:
            shading = _to_rgba(heat).movedim(0, -1)[None].numpy()
            panel = plots.plot([signal], model.config, shading=shading)
        else:
            size = resolve_size(max(PANEL_LENGTH, keep_size * max(heat.shape)), heat.shape[1:])
            image = previews.to_tiles(signal, model.config)[:, :, : heat.shape[1]]
            image = interpolate(image.float(), size, mode="area")[0].expand(3, -1, -1)
            rgba = _to_rgba(adaptive_max_pool2d(heat, size))  # keeps a small defect visible
            overlay = image.lerp(255 * rgba[:3], rgba[3])
            panel = previews.to_pil_image(torch.cat([image, overlay], 2).round().byte())
        caption = f"{name[-44:]}\nscore {result.scores[row]:.2f}, {result.format_verdict(row)}"
        yield _add_caption(panel, caption, "firebrick" if result.unusual[row] else "black")


def _to_rgba(heat: Tensor) -> Tensor:
    """From transparent through yellow to red."""
    return torch.cat([1 + 0 * heat, 1 - heat, 0 * heat, (1.6 * heat).clamp(max=0.8)])


def _add_caption(image: Image.Image, text: str, color: str) -> Image.Image:
    size = max(2 * PANEL_LENGTH, image.width), image.height + CAPTION_HEIGHT
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image, (0, CAPTION_HEIGHT))
    ImageDraw.Draw(canvas).text((0, 0), text, color, ImageFont.load_default(13))
    return canvas
