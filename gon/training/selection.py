"""Choosing by validation error: a run's best weights, and a model for a user's own data."""

import contextlib
import copy
import functools
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gon.baselines import MAX_AXIS_VALUES, fit_pca, score_baselines
from gon.config import Options, Settings
from gon.data import SignalDataset
from gon.evaluation.metrics import evaluate
from gon.model import BaseGON
from gon.optimization.backend import choose_backend
from gon.optimization.trainer import REPORT_INTERVALS, Trainer
from gon.training.batches import initialize_from_data, make_task
from gon.training.presets import resolve_settings
from gon.training.splits import Splits
from gon.utils.devices import fork_seeded_rng
from gon.utils.errors import Diverged, format_shape
from gon.utils.messages import format_table, log_message

VALIDATION_GROWTH = 1.25  # the ratio of the steps of consecutive validations
TRIAL_FRACTION = 0.02  # of the run, for each of up to four trials
MIN_TRIAL_STEPS, TRIAL_VALIDATION_VALUES = 10, 2**18
TIE_MARGIN, SHIFT_MARGIN = 1.02, 1.2
LAYOUT_OPTIONS = {"grid", "global_dim", "anchors"}
DECODER_OPTIONS = {"decoder", "global_dim", "patch", "width", "depth", "step_scale", "lr"}


def compute_validation_error(model: BaseGON, validation: SignalDataset) -> float:
    """The MSE; times the rate, for a codec; or the negative ELBO, for a variational model."""
    scores = evaluate(model, replace(validation, units_checked_for=model.config), ssim=False)
    if math.isfinite(scores.get("elbo", math.nan)):
        return -scores["elbo"]
    return scores["relative_mse"] * scores.get("bpp", 1)


@dataclass
class BestWeights:
    """The weights with the lowest validation error so far."""

    is_enabled: bool = True  # only if training minimizes that error
    error: float = math.inf
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, model: BaseGON, validation: SignalDataset) -> None:
        if self.is_enabled and (error := compute_validation_error(model, validation)) <= self.error:
            self.error = error
            self.weights = copy.deepcopy(model.get_trained_modules().state_dict())

    def on_step(self, model: BaseGON, validation: SignalDataset, step: int) -> None:
        """Update at geometrically spaced steps, which do not depend on the clock."""
        interval = REPORT_INTERVALS[model.device.type]
        now, before = (int(math.log(max(1, n), VALIDATION_GROWTH)) for n in (step, step - interval))
        if step % interval == 0 and now > before:
            self.update(model, validation)

    def finalize(self, model: BaseGON, validation: SignalDataset, may_tune: bool) -> float:
        """Tune the last weights and the best, leave the better in `model`, and return its error."""
        modules, final = model.get_trained_modules(), BestWeights()
        for weights in filter(None, (self.weights, copy.deepcopy(modules.state_dict()))):
            modules.load_state_dict(weights)
            if may_tune:
                model.decoder.tune(lambda: compute_validation_error(model, validation))
            final.update(model, validation)
        modules.load_state_dict(final.weights or modules.state_dict())
        return final.error


def select_settings(
    options: Options, splits: Splits, device: torch.device, parent: BaseGON | None
) -> Settings:
    """A new run's settings. For a user's own data, trials choose what `options` leave open."""

    def resolve(options: Options) -> Settings:
        return resolve_settings(options, splits, device.type, parent.config if parent else None)

    default = resolve(options)
    model, is_preset = default.model, splits.source.dataset_name or options.get("preset") == "paper"
    is_plain = (model.loss, model.bottleneck, default.recipe.masks) == ("mse", "plain", False)
    is_open = is_plain and model.decoder in ("siren", "trunk") and not (model.native or parent)
    if is_preset or not is_open or not splits.has_validation:
        return default
    value_count, latent_dim = math.prod(default.model.shape), default.model.latent_dim
    validation = splits.validation.subset(slice(max(4, TRIAL_VALIDATION_VALUES // value_count)))

    @functools.cache
    def run_trial(settings: Settings, is_trained: bool = True) -> float:
        return _run_trial(settings, splits.training, validation, device, is_trained)

    def vary(**changes: Any) -> Settings:
        return resolve({**changes, **options})

    pca = fit_pca(splits.training.subsample(256), 1, default.model)
    mean_error = score_baselines(pca, validation, default.model, ssim=False)["mean"]["relative_mse"]
    is_global = math.prod(default.model.grid) == 1
    if is_global and "latent_dim" not in options and run_trial(default, False) > mean_error / 2:
        # Grow the latent until it explains 90% of the variance, unless none explains even half.
        for dim in [latent_dim << n for n in range(1, 6) if latent_dim << n <= value_count // 4]:
            error = run_trial(resolve({**options, "latent_dim": dim}), False)
            if error <= mean_error / 2:
                options, latent_dim = {**options, "latent_dim": dim}, dim
            if error <= mean_error / 10:
                break

    # In order of preference. The last starts exactly at PCA.
    candidates, may_be_global = [vary()], latent_dim * value_count <= MAX_AXIS_VALUES
    is_global = math.prod(candidates[0].model.grid) == 1
    if not options.keys() & DECODER_OPTIONS and (may_be_global or not is_global):
        layout = {"grid": (1,), "latent_dim": latent_dim} if is_global else {}  # the same size
        candidates.insert(0, vary(decoder="siren", **layout))
    max_error = math.inf
    if not options.keys() & LAYOUT_OPTIONS and may_be_global:
        candidates.append(vary(grid=(1,), latent_dim=latent_dim, shift=0))
        max_error = 1.00001 * run_trial(candidates[-1], False)  # so that rounding breaks no tie
    if len(candidates := list(dict.fromkeys(candidates))) == 1:
        return candidates[0]
    leader = min(candidates, key=run_trial)
    candidates.append(leader.override({"shift": options.get("shift", 0)}))
    lowest = min(map(run_trial, candidates))
    # Shifts help only later, once a model would overfit, so they get a wider margin.
    scores = {
        settings: run_trial(settings) / (SHIFT_MARGIN if settings.recipe.shift else 1)
        for settings in candidates
        if run_trial(settings) <= max(lowest, max_error)
    }
    chosen = next(s for s, score in scores.items() if score <= TIE_MARGIN * min(scores.values()))
    rows: dict[str, dict] = {
        describe_model(s): {"error": run_trial(s) / (mean_error or 1)} for s in candidates
    }
    rows[describe_model(chosen)]["chosen"] = "yes"
    log_message(
        "Validation error of trials, over the mean example's:",
        *format_table(rows, ["error", "chosen"]),
    )
    return chosen


def _run_trial(
    settings: Settings,
    training: SignalDataset,
    validation: SignalDataset,
    device: torch.device,
    is_trained: bool,
) -> float:
    start_time, schedule, best = time.perf_counter(), settings.schedule, BestWeights()
    steps = schedule.steps and max(1, int(schedule.steps * TRIAL_FRACTION))
    seconds = schedule.max_seconds and schedule.max_seconds * TRIAL_FRACTION
    schedule = replace(schedule, steps=steps, max_seconds=seconds, compile="off")
    with fork_seeded_rng(schedule.seed):
        model = BaseGON(settings.model).to(device)
    initialize_from_data(model, training, replace(settings, schedule=schedule))
    best.update(model, validation)
    if is_trained and (steps or math.inf) >= MIN_TRIAL_STEPS:
        backend = choose_backend(schedule, 0, model.device)
        trainer = Trainer(make_task(model, training, settings.recipe, backend), schedule, backend)
        trainer.seconds = time.perf_counter() - start_time
        with contextlib.suppress(Diverged):
            trainer.run(title=None)
            best.update(model, validation)
    return best.error


def describe_model(settings: Settings) -> str:
    model, grid = settings.model, format_shape(settings.model.grid)
    text = f"decoder={model.decoder} latent_dim={model.latent_dim} grid={grid}"
    return f"{text} global_dim={model.global_dim} shift={settings.recipe.shift}"
