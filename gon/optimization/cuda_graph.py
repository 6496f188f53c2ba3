"""CUDA graphs: a step's hundreds of launches, recorded once and replayed as one."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch

from gon.utils.errors import summarize_error

WARMUP_CALLS = 3


class CaptureFailed(Exception):
    """The stages cannot be captured, but can still run eagerly."""


def capture_graphs(*stages: Callable[[], object]) -> list[torch.cuda.CUDAGraph]:
    """A graph of each stage, on the current GPU. The stages run eagerly a few times first.

    A graph holds only addresses: the caller must keep alive the tensors that its stage uses.
    """
    # torch's default capture stream belongs to whichever GPU captured first.
    caller, stream = torch.cuda.current_stream(), torch.cuda.Stream()
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            for stage in stages * (WARMUP_CALLS - 1):  # a stage's own errors propagate
                stage()
            try:
                # A broken capture is hard to recover from, so find the usual causes without one.
                with _forbid_synchronization():
                    for stage in stages:
                        stage()
                gc.collect()  # an old graph that was freed during the capture would abort it
                return [_record_stage(stage, stream) for stage in stages]
            except RuntimeError as error:
                raise CaptureFailed(summarize_error(error.__context__ or error)) from error
    finally:
        caller.wait_stream(stream)


def _record_stage(stage: Callable[[], object], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    def record(function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            function()
        return graph

    try:
        return record(stage)
    except RuntimeError:
        # torch 2.11 leaves the random generator in capture mode until a capture succeeds.
        record(lambda: torch.zeros(1, device="cuda"))
        raise


@contextlib.contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make `.item()` and copies to or from the host raise."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
