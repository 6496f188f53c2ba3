"""What a run does beside its steps: checkpoints, logs, and finalization."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gon.api.model import GON, save
from gon.applications.anomalies.calibration import fit_detector
from gon.baselines import fit_pca, format_comparison, score_baselines
from gon.config import (
    TRAIN_OPTIONS,
    Reading,
    Schedule,
    Settings,
    collect_options,
    document_options,
    parse_options,
)
from gon.data import SignalDataset
from gon.evaluation.metrics import evaluate
from gon.optimization.trainer import Report, Trainer, TrainerState
from gon.storage.runs import Checkpoint, HeldOut, Source
from gon.training.prior import FLOW_SECONDS, fit_prior_to_dataset
from gon.training.selection import BestWeights, compute_validation_error
from gon.training.splits import Splits
from gon.training.tensorboard import GonLogger
from gon.utils.files import FileInUse
from gon.utils.messages import log_message

CHECKPOINT_SECONDS, LOG_SECONDS = 30, 5
MAX_OVERHEAD = 0.03  # the fraction of the time for each of those two
MIN_FINAL_VALUES = 400_000  # of the training data that finalization reads
PREVIEW_PRIOR_VALUES = 2**19
MIN_PRIOR_STEPS, MAX_PRIOR_STEPS = 50, 20_000
PRIOR_OPTIONS = collect_options(Schedule)
PRIOR_OPTIONS |= {name: TRAIN_OPTIONS[name] for name in ("batch_size", "flip", "shift")}


@dataclass
class Run:
    """The state that callbacks share. Only the main rank has one."""

    directory: Path
    model: GON
    splits: Splits
    settings: Settings
    trainer: Trainer
    best: BestWeights
    previous: GON | None = None  # the finished model that this run extends; it stays until beaten

    @property
    def validation(self) -> SignalDataset:
        return replace(self.splits.validation, units_checked_for=self.model.config)

    def get_training_subset(self) -> SignalDataset:
        """No more examples than training has seen, so that a short run finishes quickly."""
        min_count = max(16, MIN_FINAL_VALUES // math.prod(self.model.config.shape))
        seen_count = self.trainer.step * self.settings.recipe.batch_size
        return self.splits.training.subsample(max(min_count, seen_count))

    def save_state(self, state: TrainerState, is_finished: bool = False) -> None:
        Checkpoint(
            self.settings,
            self.trainer.backend,
            self.splits.source,
            self.splits.fingerprint,
            state,
            finished=is_finished,
            extends=self.previous is not None,
            best_error=self.best.error,
            best_weights=self.best.weights,
        ).save(self.directory)

    def save_checkpoint(self) -> None:
        self.save_state(self.trainer.get_state())
        if self.previous is None:
            preview_prior, self.model.prior = self.model.prior, None
            try:
                save(self.model, self.directory)
            finally:
                self.model.prior = preview_prior

    def fit_preview_prior(self) -> None:
        """A cheap Gaussian, so that logs and callbacks can sample. It is never saved."""
        if self.settings.recipe.prior:
            count = max(8, PREVIEW_PRIOR_VALUES // math.prod(self.model.config.shape))
            kind = "normal" if self.model.bottleneck.prior == "normal" else "gaussian"
            fit_prior_to_dataset(self.model, self.splits.training.subsample(count), kind, {})


ReportCallback = Callable[[Run, Report], object]


def throttle(function: Callable[[Run], object], seconds: float) -> ReportCallback:
    """Call `function` every `seconds`, or less often if it is slow, while training is stable."""
    due_time = time.perf_counter() + seconds

    def on_report(run: Run, report: Report) -> None:
        nonlocal due_time
        if (start := time.perf_counter()) >= due_time and not run.trainer.monitor.bad_steps:
            function(run)
            end = time.perf_counter()
            due_time = end + max(seconds, (end - start) / MAX_OVERHEAD)

    return on_report


def track_best_weights(run: Run, report: Report) -> None:
    """Validation takes time, and a model does not overfit in its first two epochs."""
    if report.step * run.settings.recipe.batch_size > 2 * len(run.splits.training):
        run.best.on_step(run.model, run.validation, report.step)


def make_checkpointer(every: int | None) -> ReportCallback:
    def save_checkpoint(run: Run) -> None:
        try:
            run.save_checkpoint()
        except FileInUse as error:
            log_message(f"Skipping a checkpoint: {error}")

    def on_report(run: Run, report: Report) -> None:
        if every and report.step % every == 0 and not run.trainer.monitor.bad_steps:
            save_checkpoint(run)

    return on_report if every else throttle(save_checkpoint, CHECKPOINT_SECONDS)


def make_validation_logger(logger: GonLogger) -> ReportCallback:
    def log_validation(run: Run) -> None:
        run.fit_preview_prior()
        logger.log_validation(run.model, run.validation, run.trainer.step)

    return throttle(log_validation, LOG_SECONDS)


# Finalization


def select_weights(run: Run) -> None:
    error = run.best.finalize(run.model, run.validation, run.splits.has_validation)
    if run.previous and compute_validation_error(run.previous, run.validation) < error:
        log_message(
            f"The earlier model is better than that of step {run.trainer.step:,}, and stays"
        )
        run.model = run.previous


def fit_final_prior(run: Run) -> None:
    """A flow trains for the run's steps or half its seconds, and no less than it did before."""
    recipe, schedule, step = run.settings.recipe, run.settings.schedule, run.trainer.step
    previous = run.previous and run.previous.prior
    if not (kind := previous.name if previous else recipe.prior):
        return
    steps = schedule.steps and min(max(MIN_PRIOR_STEPS, schedule.steps), MAX_PRIOR_STEPS)
    seconds = schedule.max_seconds and min(FLOW_SECONDS, schedule.max_seconds / 2)
    if recipe.prior_seconds:
        steps, seconds = None, recipe.prior_seconds
    elif previous and previous.steps > step:
        steps, seconds = previous.steps, None
    options: dict[str, Any] = {"steps": steps, "max_seconds": seconds, "seed": schedule.seed}
    options |= {"flip": recipe.flip, "shift": recipe.shift, "cuda_graph": schedule.cuda_graph}
    if source := run.model.sources.get("prior"):
        signals = run.model.read(source.location, source.reading, split="train")
    else:
        signals = run.get_training_subset()
    fit_prior_to_dataset(run.model, signals, kind, options)


def calibrate_detector(run: Run) -> None:
    model, recipe, (training, validation) = run.model, run.settings.recipe, run.splits.untiled
    if source := model.sources.get("detector"):
        model.detector = fit_detector(model, model.read(source.location, source.reading))
    elif not model.config.quality:  # a codec's file should be small
        crop_values = model.config.shape[0] * math.prod(model.layout.for_window(recipe.window).size)
        max_values = max(
            MIN_FINAL_VALUES / 4, run.trainer.step * recipe.batch_size * crop_values / 16
        )
        held_out = validation if run.splits.has_validation else None
        model.detector = fit_detector(model, training, held_out, max_values)


def report_baselines(run: Run) -> None:
    """Fit PCA, store it with the held-out examples, and print it beside the model."""
    config, splits, validation = run.model.config, run.splits, run.validation
    # PCA has no rate to compare with a codec's.
    pca = None if config.quality else fit_pca(run.get_training_subset(), config.latent_dim, config)
    HeldOut(splits.held_out, pca, splits.source, splits.fingerprint).save(run.directory)
    scores = evaluate(run.model, validation, ssim=False) | {"latents": config.latent_dim}
    scores["baselines"] = score_baselines(pca, validation, config, ssim=False) if pca else {}
    log_message(
        f"Saved {run.directory} at step {run.trainer.step:,}. Errors on {len(validation):,} "
        f"{'validation' if splits.has_validation else 'training'} examples:",
        *format_comparison(scores, config),
    )


@document_options(PRIOR_OPTIONS)
def fit_prior(model: GON, data: Any, kind: str = "mixture", **options: Any) -> None:
    """Replace `model.prior` by a distribution p(z) fitted to the latents of `data`.

    `kind` is mixture, gaussian, flow or, for a variational model, normal. A flow trains for 120
    seconds by default, or until its validation loss rises. A mixture uses only the options `seed`,
    `flip` and `shift`. A named dataset gives its training split.

    Example:
        >>> gon.fit_prior(model, "mnist-sample", "gaussian")
        >>> model.sample(2).shape
        torch.Size([2, 1, 28, 28])
    """
    options = parse_options(options, PRIOR_OPTIONS)
    fit_prior_to_dataset(model, model.read(data, split="train"), kind, options)
    model.sources["prior"] = Source().locate(data, Reading())


def calibrate(model: GON, data: Any, **reading: Any) -> None:
    """Calibrate `model.anomalies` on normal examples that the model never trained on.

    `gon.train` does this with its validation set. Call it for a model that you trained in your own
    loop, or when you have more normal examples. `gon.save` stores the result.

    Example:
        >>> gon.calibrate(model, "mnist-sample:test")
        >>> bool(model.anomalies(1 - images).unusual.all())
        True
    """
    model.detector = fit_detector(model, model.read(data, Reading(**reading)))
    model.sources["detector"] = Source().locate(data, Reading(**reading))
