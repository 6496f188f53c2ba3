"""`gon.train`: from data and options to a finished run directory.

It minimizes `BaseGON.loss` (gon/model.py), whose latents come from gon/origin.py.
"""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gon.api import callbacks
from gon.api.model import GON, load, save
from gon.config import TRAIN_OPTIONS, Options, Settings, document_options, parse_options
from gon.data.named import SAMPLE
from gon.optimization.backend import Backend, choose_backend
from gon.optimization.distributed import join_process_group
from gon.optimization.trainer import Report, Trainer
from gon.storage.models import check_shapes
from gon.storage.runs import Checkpoint, HeldOut, choose_run_directory, lock_run_directory
from gon.training.batches import initialize_from_data, make_task
from gon.training.presets import expand_options, resolve_resumed_settings
from gon.training.selection import BestWeights, describe_model, select_settings
from gon.training.splits import Splits, read_splits
from gon.training.tensorboard import GonLogger
from gon.utils.devices import fork_seeded_rng, has_bfloat16
from gon.utils.errors import (
    Diverged,
    GonError,
    format_shape,
    prefix_errors,
    translate_memory_errors,
)
from gon.utils.files import MODEL_FILE, RESUME_FILE
from gon.utils.messages import log_message

UserCallback = Callable[[Report, GON], object]


@document_options(TRAIN_OPTIONS)
def train(
    data: Any = None,
    out: str | Path | None = None,
    *,
    decoder: str | nn.Module | None = None,
    callback: UserCallback | None = None,
    **options: Any,
) -> GON:
    """Train a GON, fit its prior, save both in a run directory, and return the model.

    Training minimizes `GON.loss`. The preset chooses every option that is left out.

    Args:
        data: A dataset's name (mnist-sample by default), a directory of images, an .npy or .npz
            file, a table, an array, a tensor, PIL images or a torch Dataset.
        out: The run directory, which also holds TensorBoard's logs. Default: a new one in runs/.
        decoder: siren, trunk, conv, the name of your own `gon.Decoder`, or a module.
        callback: Called as `callback(report, model)` every 20 steps, or 100 on a GPU, and after
            the first and the last. If it raises, the run is saved for `resume=True` first.

    Example:
        >>> steps = []
        >>> model = gon.train(steps=3, callback=lambda report, _: steps.append(report.step))
        >>> steps
        [1, 3]
    """
    name, module = (decoder, None) if isinstance(decoder, str | None) else ("custom", decoder)
    options = expand_options(parse_options(options | {"decoder": name}, TRAIN_OPTIONS))
    resume, init = options.get("resume", False), options.get("init")
    with contextlib.ExitStack() as stack:
        stack.enter_context(translate_memory_errors("--batch-size, --points, --size or --width"))
        context, device = stack.enter_context(join_process_group(options.get("device", "auto")))
        directory = Path(out or choose_run_directory(_get_title(data), resume)).expanduser()
        if context.is_main:
            stack.enter_context(lock_run_directory(directory, resume))
        saved = context.gather(_find_checkpoint(directory) if resume and context.is_main else None)[
            0
        ]
        parent = load(init, decoder=module) if init and not saved else None
        splits = read_splits(data, options, saved, parent.config if parent else None, directory)

        start_time = time.perf_counter()
        if saved:
            settings = resolve_resumed_settings(saved.settings, options)
        else:  # trials may be timed, so the main rank's choice holds for all
            settings = context.gather(select_settings(options, splits, device, parent))[0]
        if settings.recipe.batch_size % (rank_count := context.world_size):
            raise GonError(
                f"batch_size (--batch-size) must be a multiple of the {rank_count} ranks"
            )
        with fork_seeded_rng(settings.schedule.seed):
            model = GON.from_config(settings.model, module).to(device)
        model.decoder.check_output()
        if not saved:
            _initialize(model, splits, settings, parent)
        start_seconds = context.gather(time.perf_counter() - start_time)[0]

        backend = _choose_backend(model, settings, options, saved)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(backend.threads)
        task = make_task(model, splits.training, settings.recipe, backend)  # minimize model.loss
        trainer = Trainer(task, settings.schedule, backend, context)
        # Initialization is learning too, so it is on the clock; but steps get at least half.
        trainer.seconds = min(start_seconds, (settings.schedule.max_seconds or math.inf) / 2)
        is_selectable = settings.model.loss == "mse" and not settings.recipe.masks
        run = callbacks.Run(directory, model, splits, settings, trainer, BestWeights(is_selectable))
        if saved:
            _restore(run, saved)
        try:
            if not context.is_main:
                trainer.run(report_every=settings.recipe.checkpoint_every)
            elif saved and saved.finished and trainer.progress >= 1:
                log_message(f"{directory} is finished; raise --steps or --max-seconds to continue")
                run.model = load(directory, device, module)
            else:
                if saved and (directory / MODEL_FILE).exists():
                    _keep_previous(run, saved, module, options.get("force", False))
                _run_with_callbacks(run, callback)
        except (Diverged, KeyboardInterrupt):
            context.wait()  # torchrun would kill the main rank, unsaved, once another exits
            raise
        if rank_count > 1:  # only the main rank has the final weights, the prior and the detector
            run.model.load_state_dict(context.gather(run.model.cpu().state_dict())[0])
        return run.model.to(device)


def _run_with_callbacks(run: callbacks.Run, callback: UserCallback | None) -> None:
    trainer, recipe, splits = run.trainer, run.settings.recipe, run.splits
    with contextlib.closing(GonLogger(run.directory, trainer.step)) as logger:
        report_callbacks: list[callbacks.ReportCallback] = [
            lambda run, report: logger.log_report(report, recipe.batch_size),
            callbacks.track_best_weights,
            callbacks.make_checkpointer(recipe.checkpoint_every),
            callbacks.make_validation_logger(logger),
        ]

        def on_report(report: Report) -> None:
            for function in report_callbacks:
                function(run, report)
            try:
                if callback:
                    callback(report, run.model)
            except Exception:
                run.save_checkpoint()
                raise

        log_message(_describe_run(run))
        logger.log_settings(run.settings)
        if not trainer.step:
            run.best.update(run.model, run.validation)
            run.save_checkpoint()
        if not HeldOut.get_path(run.directory).exists():
            HeldOut(splits.held_out, None, splits.source, splits.fingerprint).save(run.directory)
        if callback:
            run.fit_preview_prior()
        try:
            trainer.run(on_report, recipe.checkpoint_every)
        except (Diverged, KeyboardInterrupt) as error:
            run.save_checkpoint()
            if isinstance(error, KeyboardInterrupt):
                log_message(f"Stopped at step {trainer.step:,}. Continue with --resume")
            raise

        run.save_checkpoint()
        final_state = trainer.get_state()
        callbacks.select_weights(run)
        if run.model is not run.previous:
            for finalize in callbacks.fit_final_prior, callbacks.calibrate_detector:
                finalize(run)
            save(run.model, run.directory)
            logger.log_validation(run.model, run.validation, trainer.step)
            logger.log_embedding(run.model, run.validation, trainer.step)
        callbacks.report_baselines(run)
        run.save_state(final_state, is_finished=True)


def _initialize(model: GON, splits: Splits, settings: Settings, parent: GON | None) -> None:
    mask = splits.statistics.missing_mask
    if mask is not None and model.missing_mask is not None and not settings.model.native:
        model.missing_mask.copy_(mask)
    if parent:
        model.get_trained_modules().load_state_dict(parent.get_trained_modules().state_dict())
        model.decoder.tune(None)
    else:
        initialize_from_data(model, splits.training, settings)


def _choose_backend(
    model: GON, settings: Settings, options: Options, saved: Checkpoint | None
) -> Backend:
    """A resumed run keeps its choices where it can, and so its rounding."""
    schedule, device = settings.schedule, model.device
    if saved and options.get("precision", "auto") == "auto":
        schedule = replace(schedule, precision="auto" if saved.backend.bfloat16 else "float32")
    is_auto = schedule.precision == "auto"
    is_float32 = not has_bfloat16(device) if is_auto else schedule.precision == "float32"
    if options.get("compile", "auto") == "auto":
        if saved:
            schedule = replace(schedule, compile="on" if saved.backend.compile else "off")
        elif any(model.config.anchors) and device.type == "cpu" and is_float32:
            schedule = replace(schedule, compile="off")  # it gains 10% at most, and takes 35 s
    backend = choose_backend(schedule, model.decoder.estimate_flops(settings.recipe), device)
    threads = min(saved.backend.threads, os.cpu_count() or 1) if saved else backend.threads
    return replace(backend, threads=threads)


def _find_checkpoint(directory: Path) -> Checkpoint | None:
    if (directory / RESUME_FILE).exists():
        return Checkpoint.load(directory)
    if (directory / MODEL_FILE).exists():
        raise GonError(f"{directory} holds a model but no {RESUME_FILE}; choose another --out")
    return None


def _restore(run: callbacks.Run, saved: Checkpoint) -> None:
    state = (saved if saved.trainer.tensors else Checkpoint.load(run.directory, run.model)).trainer
    with prefix_errors(run.directory / RESUME_FILE):
        check_shapes(run.trainer.take_step.tensors, state.tensors)
        if saved.best_weights:
            check_shapes(run.model.get_trained_modules().state_dict(), saved.best_weights)
    run.trainer.load_state(state)
    run.best.error, run.best.weights = saved.best_error, saved.best_weights
    run.model.decoder.tune(None)  # format 2 stored a finished run's tuned weights


def _keep_previous(
    run: callbacks.Run, saved: Checkpoint, module: nn.Module | None, force: bool
) -> None:
    """Keep what the user made from the model that this run will replace."""
    previous = load(run.directory, run.model.device, copy.deepcopy(module))
    run.previous = previous if saved.finished or saved.extends else None
    run.model.sources = {part: s for part, s in previous.sources.items() if s.exists}
    if (lost := sorted(previous.sources.keys() - run.model.sources.keys())) and not force:
        raise GonError(
            f"the {lost[0]} of {run.directory} was fitted to data that cannot be read again. Pass "
            "force (--force) to fit it to the training data, or continue in a new run with --init"
        )
    if run.previous or previous.sources or previous.config.quality:
        previous.archive(run.directory)


def _get_title(data: Any) -> str:
    data = SAMPLE if data is None else data
    return (isinstance(data, str | Path) and Path(data).resolve().stem.partition(":")[0]) or "data"


def _describe_run(run: callbacks.Run) -> str:
    settings, backend, step = run.settings, run.trainer.backend, run.trainer.step
    precision = ("bfloat16" if backend.bfloat16 else "float32") + ", compiled" * backend.compile
    return (
        f"{f'Resuming at step {step:,}' if step else 'Training'} on {len(run.splits.training):,} "
        f"examples of {format_shape(settings.model.shape)} ({run.model.device}, {precision}), into "
        f"{run.directory}: {describe_model(settings)} width={settings.model.width} depth="
        f"{settings.model.depth} batch_size={settings.recipe.batch_size} lr={settings.schedule.lr}"
    )
