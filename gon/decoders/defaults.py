"""Each decoder's default settings for a problem. The CPU's were tuned on validation sets."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gon.config import ModelConfig, Options, Recipe, Schedule, Settings, per_axis
from gon.latents import Layout
from gon.optimization.backend import GPU_SPEEDUP

OVERSHOOT, ANCHORED_OVERSHOOT = 0.1, 0.005  # the weight of error that clamping removes
MAX_SHORT_DIM = 64  # a latent of at most this many dimensions is always global
CELL_DIM, GLOBAL_DIM = 16, 32
CELL_LENGTH = {1: 64, 2: 8, 3: 4}  # by axis count; also the cells along a training crop
SMALL_VALUES, DENSE_VALUES, LARGE_POINTS = 1024, 4096, 2**16  # thresholds of a signal's size
# At a constant rate a trunk's weights keep growing, and a deep one diverges after 3,500 steps.
STEADY_STEPS, DEEP_STEADY_STEPS = 6000, 1000


@dataclass(frozen=True)
class Problem:
    """What a decoder's defaults may depend on."""

    shape: tuple[int, ...]
    options: Options = field(default_factory=dict)  # those that the user chose
    device: str = "cpu"
    seconds: float = 300  # of training
    example_count: int = 10_000
    dataset_name: str | None = None  # of a named dataset
    is_quick: bool = False
    has_pixels: bool = True

    @property
    def latent_dim(self) -> int | None:
        return self.options.get("latent_dim")

    @property
    def has_bottleneck(self) -> bool:
        return self.options.get("bottleneck", "plain") != "plain"

    @property
    def width_factor(self) -> float:
        """How much wider a convolutional network this run has time for than a default CPU run."""
        seconds = self.seconds * (GPU_SPEEDUP if self.device == "cuda" else 1)
        return min(4, math.sqrt(max(1, seconds / 300)))


def choose_generic_settings(problem: Problem, decoder: str) -> Settings:
    width = 128 if problem.device == "cuda" and not problem.is_quick else 64
    latent_dim = problem.latent_dim or choose_global_dim(problem.shape)
    model = ModelConfig(
        problem.shape, latent_dim, width, decoder=decoder, step_scale=1.0, overshoot=OVERSHOOT
    )
    return Settings(model, Recipe(batch_size=64), Schedule(lr=3e-3))


def choose_global_dim(shape: tuple[int, ...]) -> int:
    """32 for 1-D and grayscale signals and 256 for color, or a quarter of a tiny signal."""
    return min(32 if shape[0] == 1 or len(shape) == 2 else 256, max(1, math.prod(shape) // 4))


def _choose_grid(problem: Problem, latent_dim: int | None) -> Layout:
    """The user's grid, or else the one that gives each cell about CELL_DIM dimensions."""
    channels, *size = problem.shape

    def divide(cell_length: int) -> tuple[int, ...]:
        return tuple(-(-length // cell_length) for length in size)

    if "grid" in problem.options:
        grid = per_axis("grid", problem.options["grid"], len(size))
    elif latent_dim is None:
        grid = divide(CELL_LENGTH[len(size)])
    else:
        grids = sorted({divide(length) for length in range(2, max(size))} | {divide(max(size))})
        grids = [grid for grid in grids if not latent_dim % math.prod(grid)]
        ratios = {grid: latent_dim / math.prod(grid) / CELL_DIM for grid in grids}
        grid = min(ratios, key=lambda g: max(ratios[g], 1 / ratios[g]))
    if math.prod(grid) == 1:
        return _make_global_layout(problem, latent_dim)
    default_dim = math.prod(grid) * (CELL_DIM if channels > 1 else CELL_DIM // 2)
    return Layout(size, grid, max(1, (latent_dim or default_dim) // math.prod(grid)))


def _make_global_layout(problem: Problem, latent_dim: int | None) -> Layout:
    size = problem.shape[1:]
    return Layout(size, [1] * len(size), latent_dim or choose_global_dim(problem.shape))


def _needs_grid(problem: Problem) -> bool:
    return any(problem.options.get(name) for name in ("grid", "native", "global_dim"))


class SirenSize(NamedTuple):
    width: int
    depth: int
    anchor_count: int  # in a batch
    lr: float


# For each device, for a global latent and for a grid, by the minimum seconds of training.
SIREN_SIZES = {
    ("cpu", "global"): {
        0: SirenSize(128, 5, 1024, 2e-2),
        60: SirenSize(160, 5, 1536, 2e-2),
        200: SirenSize(176, 7, 2048, 8e-3),
    },
    ("cpu", "grid"): {0: SirenSize(192, 3, 1536, 1e-2), 200: SirenSize(256, 4, 2048, 1e-2)},
    ("cuda", "global"): {0: SirenSize(256, 6, 4096, 1.5e-2)},
    ("cuda", "grid"): {0: SirenSize(384, 5, 8192, 8e-3)},
}


def choose_siren_settings(problem: Problem) -> Settings:
    (channels, *size), options, latent_dim = problem.shape, problem.options, problem.latent_dim
    is_small = math.prod(size) <= SMALL_VALUES and (channels == 1 or len(size) == 1)
    if not _needs_grid(problem) and (is_small or (latent_dim or math.inf) <= MAX_SHORT_DIM):
        layout = _make_global_layout(problem, latent_dim)
    else:
        layout = _choose_grid(problem, latent_dim)
    # One anchor per cell of a grid; otherwise up to 4 per axis, 16 to 256 points apart.
    is_global, window = layout.cell_count == 1, CELL_LENGTH[len(size)]
    anchors = [max(min(4, -(-n // 16)), -(-n // 256)) if is_global else 1 for n in size]
    anchors = list(per_axis("anchors", options.get("anchors", anchors), len(size)))
    crop = layout.for_window(window)
    if not all(anchors):
        return _choose_pointwise_settings(problem, layout, crop.cell_count)

    sizes = SIREN_SIZES[problem.device, "global" if is_global else "grid"]
    network = sizes[max(seconds for seconds in sizes if seconds <= problem.seconds)]
    is_plain_mse = options.get("loss", "mse") == "mse" and not problem.has_bottleneck
    model = ModelConfig(
        problem.shape,
        layout.dim,
        network.width,
        network.depth,
        grid=layout.grid,
        join="first",
        anchors=tuple(anchors),
        frequency=1.5 * max(anchors),
        overshoot=ANCHORED_OVERSHOOT if is_plain_mse else OVERSHOOT,
        step_scale=0.5,
    )
    by_anchors = network.anchor_count // (crop.cell_count * math.prod(anchors))
    batch_size = min(by_anchors, 2**21 // (channels * math.prod(crop.size)))
    recipe = Recipe(max(8, batch_size // 8 * 8), window=window)
    return Settings(model, recipe, Schedule(network.lr, weight_decay=0.1))


def _choose_pointwise_settings(problem: Problem, layout: Layout, crop_cells: int) -> Settings:
    # Neighboring points are correlated, so a step scores few of them, from more examples.
    point_count = math.prod(layout.cell_size)
    scored_count = min(point_count, max(16, 98 // crop_cells))
    batch_size = min(256, max(8, 12544 // (crop_cells * scored_count) // 8 * 8))
    # The gradient sums over a cell's values: few add up like noise, and many in proportion.
    ratio = 28 * 28 / (problem.shape[0] * point_count)
    model = ModelConfig(
        problem.shape,
        layout.dim,
        width=128,
        grid=layout.grid,
        overshoot=OVERSHOOT,
        frequency=2 * math.sqrt(max(layout.cell_size) / 7),
        step_scale=min(math.sqrt(ratio), ratio) / 32,
    )
    recipe = Recipe(batch_size, points=scored_count, window=CELL_LENGTH[len(layout.size)])
    return Settings(model, recipe, Schedule(3e-4))


def choose_trunk_settings(problem: Problem) -> Settings:
    (channels, *size), layout = problem.shape, _choose_trunk_layout(problem)
    axis_count, is_global = len(size), layout.cell_count == 1
    is_short = layout.leading_dim <= MAX_SHORT_DIM

    def choose_patch(patch_count: int) -> int:
        exponent = round(math.log2(max(1, math.prod(size) / patch_count)) / axis_count)
        return 2 ** max(axis_count == 1, exponent)

    patch = choose_patch(50 if is_short else 200) if is_global else 16 >> axis_count
    width, depth = min(64, max(16, 8 * round(math.sqrt(channels * patch**axis_count)))), 4
    window = None if layout.global_dim or is_global else CELL_LENGTH[axis_count]
    batch_size = min(64, max(8, 49_152 // math.prod(layout.for_window(window).size) // 8 * 8))
    batch_size, steady_steps = 16 if layout.global_dim else batch_size, STEADY_STEPS
    if problem.is_quick:
        batch_size = min(batch_size, 32)
    elif problem.example_count >= 10_000 or problem.options.get("native"):
        if is_short and is_global:
            width, depth, steady_steps = width + 8, 6, DEEP_STEADY_STEPS
        width = 8 * round(width * problem.width_factor / 8)
        batch_size *= round(problem.width_factor)
    # Training a larger basis halves the step rate for no gain, and few examples overfit it.
    is_small_basis = is_short and layout.leading_dim * math.prod(problem.shape) <= 2**19
    model = ModelConfig(
        problem.shape,
        layout.dim,
        width,
        depth,
        decoder="trunk",
        grid=layout.grid,
        global_dim=layout.global_dim,
        patch=patch,
        global_patch=choose_patch(100),
        global_width=48,
        global_rate=8.0 if is_small_basis and problem.example_count >= 1000 else 0.0,
        overshoot=OVERSHOOT,
        step_scale=0.5,
    )
    schedule = Schedule(lr=8e-3, steady_steps=steady_steps)
    return Settings(model, Recipe(batch_size, window=window, every=4), schedule)


def _choose_trunk_layout(problem: Problem) -> Layout:
    shape, latent_dim, values = problem.shape, problem.latent_dim, math.prod(problem.shape)
    has_one_level = problem.dataset_name or problem.has_bottleneck
    if latent_dim:  # a long global basis holds principal axes, which need several examples each
        is_dense = 4 * latent_dim <= problem.example_count and values <= DENSE_VALUES
        is_global = latent_dim <= MAX_SHORT_DIM or is_dense
    else:
        is_global = values <= (DENSE_VALUES if len(shape) == 2 or has_one_level else SMALL_VALUES)
    if is_global and not _needs_grid(problem):
        return _make_global_layout(problem, latent_dim)
    is_image = len(shape) == 3 and math.prod(shape[1:]) <= LARGE_POINTS
    has_two_levels = is_image and not (latent_dim or has_one_level or _needs_grid(problem))
    global_dim = problem.options.get("global_dim", GLOBAL_DIM * has_two_levels)
    cells = _choose_grid(problem, latent_dim and latent_dim - global_dim)
    if cells.cell_count == 1:
        return _make_global_layout(problem, cells.dim + global_dim)
    return Layout(cells.size, cells.grid, cells.cell_dim, global_dim)
