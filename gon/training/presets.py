"""A run's settings: the decoder's defaults, then the preset's, then the user's options."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gon.config import (
    Conventions,
    ModelConfig,
    Options,
    Recipe,
    Schedule,
    Settings,
    apply_overrides,
    collect_options,
)
from gon.data.scaling import Scaling
from gon.data.statistics import Statistics, scale_to_unit_range
from gon.decoders import Decoder, Problem
from gon.latents import Bottleneck, Layout
from gon.loss import Loss
from gon.priors import Prior
from gon.training.splits import VALIDATION_VALUES, Splits
from gon.utils.errors import MAX_BATCH_VALUES, GonError, format_option, format_shape

QUICK_SECONDS, QUICK_STEPS = 20, 800
TUNED_SECONDS = {"cpu": 300, "cuda": 60}
EPOCHS, MIN_STEPS = 400, 3000
SMALL_DATASET = 10_000  # images; below this, shifting them lowers the validation error
LONG_RUN_SECONDS = 200
FLOW_STEPS, FLOW_SECONDS = 600, 15  # the shortest run that gets a flow
MIN_FLOW_EXAMPLES, MIN_GRID_FLOW_EXAMPLES, MAX_FLOW_CELLS = 4000, 100, 1024
RESUME_OPTIONS = collect_options(Schedule).keys() - {"optimizer", "seed"}
RESUME_OPTIONS |= {"checkpoint_every", "prior_seconds"}
TUNABLE_OPTIONS = {"frequency", "loss", "step_scale", "noise"}  # that may differ from `init`'s
ARCHITECTURE_OPTIONS = sorted(collect_options(ModelConfig).keys() - TUNABLE_OPTIONS)


def expand_options(options: dict[str, Any]) -> dict[str, Any]:
    """Add the options that others imply."""
    if options.get("variational"):
        options = {**options, "bottleneck": "variational"}
    if "quality" not in options:
        return options
    if options.get("native") is False or options.get("preset") == "paper" or options.get("masks"):
        raise GonError("quality is incompatible with --no-native, --masks and --preset paper")
    return {**options, "native": True}


def make_problem(options: Options, shape: tuple[int, ...], device: str, **facts: Any) -> Problem:
    """`facts` are the fields of `Problem` that describe the data."""
    default_preset = "quick" if facts.get("dataset_name") == "mnist-sample" else "tuned"
    is_quick = options.get("preset", default_preset) == "quick"
    seconds = options.get("max_seconds", QUICK_SECONDS if is_quick else TUNED_SECONDS[device])
    return Problem(shape, options, device, seconds, is_quick=is_quick, **facts)


def choose_settings(problem: Problem) -> Settings:
    """The settings of the problem's preset and options, for data in [0, 1]."""
    options = problem.options
    if options.get("preset") == "paper":
        # The authors average the inner loss over a batch of 64, and sum it over pixels.
        model = ModelConfig(problem.shape, 32, width=256, depth=4, join="first", step_scale=1 / 64)
        schedule = Schedule(lr=1e-4, steps=3000, optimizer="adam", decay=False)
        settings = Settings(model, Recipe(batch_size=64), schedule)
    else:
        settings = _choose_tuned_settings(problem)
    step_scale = settings.model.step_scale * Loss.named(options.get("loss", "mse")).step_factor
    prior = Bottleneck.named(options.get("bottleneck", settings.model.bottleneck)).prior
    prior = settings.recipe.prior if prior == Bottleneck.prior else prior
    return settings.override({"step_scale": step_scale, "prior": prior, **options})


def choose_decoder(problem: Problem) -> str:
    options = problem.options
    if "decoder" in options or "quality" in options:
        return options.get("decoder", "cosine")
    # L1's gradient is a sign, which flips whenever the origin's output moves. The trunk's is fixed.
    needs_trunk = options.get("global_dim") or "patch" in options or options.get("loss") == "l1"
    is_siren = "anchors" in options or (problem.dataset_name and not needs_trunk)
    return "siren" if is_siren else "trunk"


def is_shift_invariant(shape: tuple[int, ...], has_pixels: bool) -> bool:
    """Whether examples are images, which a shift of one pixel may leave as likely."""
    return has_pixels and len(shape) == 3 and min(shape[1:]) >= 24


def _choose_tuned_settings(problem: Problem) -> Settings:
    options, name, count = problem.options, problem.dataset_name, problem.example_count
    decoder = Decoder.named(choose_decoder(problem))
    if not isinstance(settings := decoder.defaults(problem), Settings):
        raise GonError(f"{decoder.__name__}.defaults must return its settings")
    layout, recipe = Layout.from_config(settings.model), settings.recipe
    crops_per_example = layout.cell_count / layout.for_window(recipe.window).cell_count
    steps = max(MIN_STEPS, int(EPOCHS * count * crops_per_example / recipe.batch_size))
    limits = {"steps": steps, "max_seconds": TUNED_SECONDS[problem.device]}
    if problem.is_quick:
        limits = {"steps": QUICK_STEPS, "max_seconds": QUICK_SECONDS}

    is_native = options.get("native")
    has_images = is_shift_invariant(problem.shape, problem.has_pixels)
    shift = count < SMALL_DATASET and not is_native
    if name and any(settings.model.anchors) and "shift" not in options:
        # A SIREN has no translation invariance, so a long run overfits without shifts.
        shift = shift or problem.device == "cuda" or problem.seconds >= LONG_RUN_SECONDS
        recipe = replace(recipe, shift_fraction=0.6 if count < SMALL_DATASET else 0.35)
    is_long = options.get("steps", math.inf) >= FLOW_STEPS and problem.seconds >= FLOW_SECONDS
    is_image_grid = len(layout.grid) == 2 and layout.cell_count <= MAX_FLOW_CELLS and not is_native
    suits_flow = count >= MIN_GRID_FLOW_EXAMPLES and (layout.global_dim or is_image_grid)
    suits_flow = count >= MIN_FLOW_EXAMPLES if layout.cell_count == 1 else suits_flow
    prior = "flow" if (is_long and suits_flow) or "prior_seconds" in options else "mixture"
    flip = name in ("cifar10", "cifar100") or bool(has_images and is_native)
    recipe = replace(recipe, shift=int(has_images and shift), flip=flip, prior=prior)
    return Settings(settings.model, recipe, settings.schedule.override(limits))


def resolve_settings(
    options: Options, splits: Splits, device: str, parent: ModelConfig | None
) -> Settings:
    """The settings of a new run, with its data's scale and conventions."""
    training, source, statistics = splits.training, splits.source, splits.statistics
    if parent:
        if training.shape != parent.shape:
            raise GonError(
                f"the model of --init takes examples of {format_shape(parent.shape)}, "
                f"but {training.source} has {format_shape(training.shape)}"
            )
        model = apply_overrides(parent, options)
        _check_unchanged(parent, model, ARCHITECTURE_OPTIONS, "in the model of --init")
        inherited = {name: getattr(parent, name) for name in ARCHITECTURE_OPTIONS}
        options = {**options, **{k: v for k, v in inherited.items() if v or k != "quality"}}
    facts: Any = {"example_count": len(training), "dataset_name": source.dataset_name}
    facts["has_pixels"] = statistics.bounded
    problem = make_problem(options, training.shape, device, **facts)
    settings = choose_settings(problem)
    model = replace(model, overshoot=settings.model.overshoot) if parent else settings.model
    model = _apply_statistics(model, statistics, options.get("preset") == "paper", parent)
    if model.quality and splits.has_gaps:
        raise GonError(f"{training.source} has gaps, which a codec cannot store; fill them first")
    if model.quality and not (parent or "step_scale" in options):
        examples = training.subsample(max(8, VALIDATION_VALUES // math.prod(model.shape))).take()
        model = Decoder.named(model.decoder).adapt_config(model, Scaling(model).normalize(examples))
    conventions = _describe_conventions(splits)
    model = replace(model, labels=training.label_names, conventions=conventions)
    recipe = settings.recipe
    if Scaling(model).by_column:  # a column with its own scale must not move
        if recipe.flip or recipe.shift or model.native:
            raise GonError("--flip, --shift and --native are incompatible with --scaling column")
        recipe = replace(recipe, window=None)
    if recipe.prior:
        Prior.named(recipe.prior).check_model(model)
    if recipe.batch_size * math.prod(model.shape) > MAX_BATCH_VALUES:
        raise GonError(
            f"a batch exceeds the limit of {MAX_BATCH_VALUES:,} values; lower --batch-size"
        )
    return Settings(model, recipe, settings.schedule)


def resolve_resumed_settings(saved: Settings, options: Options) -> Settings:
    settings = saved.override(options)
    for old, new in zip(vars(saved).values(), vars(settings).values()):
        fixed = (name for name in vars(old) if name not in RESUME_OPTIONS)
        _check_unchanged(old, new, fixed, "in the run to --resume")
    return settings


def _check_unchanged(old: Any, new: Any, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(old, name) != getattr(new, name):
            raise GonError(
                f"{format_option(name)} is {getattr(old, name)} {reason}, and cannot change"
            )


def _is_in_unit_range(statistics: Statistics) -> bool:
    """The range is rounded outward, so its upper bound may exceed 1."""
    return bool(np.min(statistics.low) >= 0 and np.max(statistics.high) <= 1.1)


def _apply_statistics(
    model: ModelConfig, statistics: Statistics, is_paper: bool, parent: ModelConfig | None
) -> ModelConfig:
    """Set the data's range, and the units that the decoder works in."""
    if Loss.named(model.loss).unit_range:
        if not _is_in_unit_range(statistics):
            raise GonError(f"--loss {model.loss} needs values from 0 to 1, such as pixels")
        statistics = scale_to_unit_range(replace(statistics, low=0.0, high=1.0, bounded=True))
    elif is_paper or Decoder.named(model.decoder).unit_range:
        statistics = scale_to_unit_range(statistics)
    elif parent and (parent.low, parent.high) == (statistics.low, statistics.high):
        statistics = replace(statistics, centre=parent.centre, spread=parent.spread)
    return apply_overrides(model, vars(statistics))


def _describe_conventions(splits: Splits) -> Conventions:
    source, source_format = splits.source, splits.untiled[0].source_format
    if source.native and source.conventions.framing != "stretch":
        raise GonError("--native keeps every input's size, so --framing does not apply")
    if source.conventions.framing == "pad" and not _is_in_unit_range(splits.statistics):
        raise GonError("--framing pad adds white, so it needs values from 0 to 1")
    table = source_format.table
    has_header = table and table.header and not (source.size or source.native)
    return replace(
        source.conventions,
        background=source_format.background,
        bits=source_format.bits,
        gaps=splits.has_gaps,
        missing=source.reading.missing,
        columns=tuple(table.columns) if table and has_header else (),
        label_column=table.name(table.roles.label)
        if table and table.roles.label is not None
        else None,
    )
