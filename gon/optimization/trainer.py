"""The training loop: the learning rate schedule, the clock, divergence, and stopping safely."""

import contextlib
import math
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from gon.config import Schedule
from gon.optimization.backend import Backend
from gon.optimization.distributed import DistributedContext
from gon.optimization.step import Task, TrainingStep
from gon.utils.devices import select_device
from gon.utils.errors import Diverged

REPORT_INTERVALS = {"cpu": 20, "cuda": 100}  # steps
MAX_QUEUED_SECONDS = 0.1  # of steps on a GPU, before the loop synchronizes
WARMUP_STEPS, DECAY_FRACTION = 100, 0.7
SMOOTHING_STEPS, MAX_DIVERGENT_STEPS = 20, 60
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}"


class Report(NamedTuple):
    """The progress of training. The loss and the speed are means since the previous report."""

    step: int
    loss: float
    rate: float  # the learning rate
    gradient_norm: float
    steps_a_second: float


@dataclass
class LossMonitor:
    """A step is divergent if the loss has tripled from its best and lost half of its progress.

    A SIREN's sines bound its output, so it often collapses to a large finite loss, not to NaN.
    """

    first: float = math.nan
    level: float = math.nan  # a moving average
    best: float = math.nan
    bad_steps: float = 0

    def observe(self, losses: Sequence[float], baseline_loss: float = -math.inf) -> None:
        """Record each step's loss. A run that starts below `baseline_loss` counts from that."""
        if math.isnan(self.first) and math.isfinite(losses[0]) and losses[0] < baseline_loss:
            self.first = self.level = self.best = baseline_loss
        for start in range(0, len(losses), SMOOTHING_STEPS):
            window = losses[start : start + SMOOTHING_STEPS]
            loss = statistics.fmean(window) if all(map(math.isfinite, window)) else math.nan
            if math.isnan(self.first):
                self.first = self.level = self.best = loss
            limit = self.best + max(2 * abs(self.best), (self.first - self.best) / 2)
            if self.bad_steps < MAX_DIVERGENT_STEPS:
                self.bad_steps = 0 if loss <= limit else self.bad_steps + len(window)
            if not math.isfinite(loss) or loss > 1000 * abs(self.first) > 0:
                self.bad_steps = math.inf
            self.level += (loss - self.level) * len(window) / SMOOTHING_STEPS
            self.best = min(self.best, self.level)

    def has_diverged(self, is_finished: bool) -> bool:
        if is_finished and self.bad_steps:  # there is no time left to recover
            return self.bad_steps >= SMOOTHING_STEPS or self.level > 10 * abs(self.first)
        return self.bad_steps >= MAX_DIVERGENT_STEPS


@dataclass(frozen=True)
class TrainerState:
    step: int
    seconds: float
    monitor: LossMonitor
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Trainer:
    """Trains a task on a schedule. A step depends only on the seed, its index and the weights."""

    def __init__(
        self,
        task: Task,
        schedule: Schedule,
        backend: Backend,
        context: DistributedContext = DistributedContext(),
    ) -> None:
        self.schedule, self.backend, self.context = schedule, backend, context
        self.take_step = TrainingStep(task, schedule, backend, context)
        self.step, self.seconds, self.monitor = 0, 0.0, LossMonitor()
        self.is_interrupted = False

    def get_state(self) -> TrainerState:
        tensors = self.take_step.get_state()
        return TrainerState(self.step, self.seconds, replace(self.monitor), tensors)

    def load_state(self, state: TrainerState) -> None:
        self.step, self.seconds, self.monitor = state.step, state.seconds, replace(state.monitor)
        self.take_step.load_state(state.tensors)

    @property
    def progress(self) -> float:
        steps, seconds = self.schedule.steps or math.inf, self.schedule.max_seconds or math.inf
        return min(1, max(self.step / steps, self.seconds / seconds))

    @property
    def learning_rate(self) -> float:
        """A linear warmup, a plateau, and a linear decay to zero."""
        schedule = self.schedule
        if not schedule.decay:
            return schedule.lr
        warmup_steps = min(WARMUP_STEPS, 1 + (schedule.steps or 10 * WARMUP_STEPS) // 10)
        warmup = max((self.step + 1) / warmup_steps, self.progress * 10)
        bound = (schedule.steady_steps or math.inf) / (self.step + 1)
        return schedule.lr * min(1, warmup, bound, (1 - self.progress) / DECAY_FRACTION)

    def run(
        self,
        on_report: Callable[[Report], object] = lambda report: None,
        report_every: int | None = None,
        title: str | None = "Training",
    ) -> None:
        """Train to the end, reporting at regular intervals and at multiples of `report_every`.

        Ctrl-C or SIGTERM finishes the step and raises KeyboardInterrupt. Divergence restores the
        best state and raises Diverged. After either, the state is safe to save.
        """
        device = self.take_step.device
        # A state is known to be good only once the steps after it are.
        good_state = candidate_state = self.get_state()
        bar = tqdm(
            desc=title,
            total=1.0,
            initial=self.progress,
            bar_format=BAR_FORMAT,
            smoothing=0.05,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            delay=0.5,
            **({} if title and self.context.is_main else {"disable": True}),
        )
        gpus = [device.index] if device.type == "cuda" else []
        with bar, select_device(device), torch.random.fork_rng(gpus), self._catch_signals():
            for report in self._iter_reports(report_every):
                if self.monitor.has_diverged(is_finished=self.progress >= 1):
                    self.load_state(good_state)
                    raise Diverged(
                        f"training diverged: the loss was {report.loss:.3g} at step {report.step}. "
                        f"The model of step {self.step} is kept. "
                        f"Lower --lr, to {self.schedule.lr / 3:.1g} or less"
                    )
                if not self.monitor.bad_steps and self.monitor.level <= self.monitor.best:
                    good_state = candidate_state
                candidate_state = self.get_state()
                bar.set_postfix_str(f"step {self.step:,}, loss {self.monitor.level:.3g}", False)
                bar.update(self.progress - bar.n)
                on_report(report)
        if self.is_interrupted:
            raise KeyboardInterrupt

    def _iter_reports(self, report_every: int | None) -> Iterator[Report]:
        take_step = self.take_step
        interval = REPORT_INTERVALS[take_step.device.type]
        losses = take_step.lr.new_zeros(interval)  # stay on the device until they are reported
        first_step = reported_step = synchronized_step = self.step
        synchronized_time = reported_time = time.perf_counter()
        queue_length = 1
        while self.progress < 1:
            lr = self.learning_rate
            losses[self.step - reported_step] = take_step(self.step, lr)
            self.step += 1
            is_first = self.step == first_step + 1
            is_due = is_first or self.step == self.schedule.steps or self.step % interval == 0
            is_due = is_due or self.step % (report_every or interval) == 0
            if not is_due and self.step - synchronized_step < queue_length:
                continue
            recent, now = losses[: self.step - reported_step].tolist(), time.perf_counter()
            # The first step compiles, so it is not timed. All ranks must agree on when to stop.
            statuses = self.context.gather((now - synchronized_time, self.is_interrupted))
            seconds = 0 if is_first else statuses[0][0]
            must_stop = any(is_interrupted for _, is_interrupted in statuses)
            self.seconds += seconds
            if take_step.device.type == "cuda" and seconds:
                queue_length = int(MAX_QUEUED_SECONDS * (self.step - synchronized_step) / seconds)
            synchronized_time, synchronized_step = now, self.step
            if is_due or must_stop or self.progress >= 1:
                if (
                    not torch.stack([p.sum() for p in take_step.optimizer.parameters])
                    .sum()
                    .isfinite()
                ):
                    recent[-1] = math.nan
                self.monitor.observe(recent, take_step.task.baseline_loss)
                norm, speed = take_step.gradient[:-1].norm(), len(recent) / (now - reported_time)
                yield Report(self.step, sum(recent) / len(recent), lr, float(norm), speed)
                reported_step, reported_time = self.step, now
                self.context.wait()  # for the main rank's callbacks, with no timeout
            if must_stop:
                self.is_interrupted = True
                return

    @contextlib.contextmanager
    def _catch_signals(self) -> Iterator[None]:
        def handle_signal(number: int, frame: object) -> None:
            if self.is_interrupted and self.context.world_size == 1 and number == signal.SIGINT:
                # A second Ctrl-C exits at once. The state may be mid-step, so it is not saved.
                raise SystemExit(128 + number)
            self.is_interrupted = True

        self.is_interrupted = False
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, handle_signal))
            yield
