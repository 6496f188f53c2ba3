"""Plotting 1-D signals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from gon.data.columns import is_number, parse_numbers
from gon.data.scaling import Scaling

STYLES: Any = {"color": "0.55", "linewidth": 2.2}, {"color": "#1f5fa8", "linewidth": 1.1}


def plot(
    versions: Sequence[Tensor],
    config: Any,
    columns: int | None = None,
    names: Sequence[str] = (),
    legend: Sequence[str] = (),
    fixed_axes: bool = False,
    shading: np.ndarray | None = None,
) -> Image.Image:
    """Plot each example's (N, C, L) `versions` in one panel, over a (1, L, RGBA) `shading`."""
    scaling, (count, channels, _) = Scaling(config), versions[0].shape
    curves = [version.detach().cpu().float() for version in versions]
    curves = list(map(scaling.to_unit_range, curves)) if scaling.by_column else curves
    panel_count = channels if len(versions) > 1 or not scaling.is_uniform else 1  # per example
    columns = min(count, columns or math.ceil(math.sqrt(count * panel_count / 2)))
    rows = math.ceil(count / columns) * panel_count
    figure = Figure((3.2 * columns, 1.7 * rows), dpi=90)
    for index, panel in np.ndindex(count, panel_count):
        x, y = index % columns, rows - 1 - (index // columns * panel_count + panel)
        axes = figure.add_axes(((x + 0.2) / columns, (y + 0.17) / rows, 0.77 / columns, 0.7 / rows))
        for version, style in zip(curves, STYLES[-len(curves) :]):
            values = version[index].chunk(panel_count)[panel].T.numpy()
            style = style if values.shape[1] == 1 else {"linewidth": 1.1}
            axes.plot(_get_positions(config, len(values)), values, **style)
        title = [*names[index : index + 1], *[f"channel {panel}"] * (panel_count > 1)]
        axes.set_title(", ".join(title)[-48:], fontsize=8, pad=3, y=1, parse_math=False)
        axes.set_ylabel("fraction of range" if scaling.by_column else "", fontsize=7)
        axes.tick_params(labelsize=7, length=2)
        axes.locator_params(nbins=4)
        axes.ticklabel_format(useOffset=False)
        if fixed_axes:
            bounds = (0, 1) if scaling.by_column else (config.low, config.high)
            axes.set_ylim(*(np.resize(bound, panel_count)[panel] for bound in bounds))
        if shading is not None:
            extent: Any = (*_get_positions(config, 2), *axes.get_ylim())
            axes.imshow(shading, aspect="auto", extent=extent, alpha=0.7)
        if legend and index == panel == 0:
            axes.legend(legend, fontsize=7)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def _get_positions(config: Any, count: int) -> np.ndarray:
    """The x coordinates: a table's header if it is numeric, such as wavelengths, or indices."""
    header, indices = config.conventions.columns, np.arange(config.shape[1])
    axis = parse_numbers(header) if header and all(map(is_number, header)) else indices
    return np.interp(np.linspace(0, len(axis) - 1, count), np.arange(len(axis)), axis)
