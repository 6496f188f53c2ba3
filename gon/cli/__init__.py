"""The `gon` command. A function's signature and docstring define its command's flags and help.

Nothing here imports torch until a command runs, so `--help` is instant.
"""

import contextlib
import ctypes
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tyro

from gon.cli.anomalies import anomalies
from gon.cli.encoding import compress, decode, decompress, encode, inpaint, reconstruct
from gon.cli.generation import explore, interpolate, sample, vary
from gon.cli.training import collect_train_flags, evaluate, export, fit, prior, render, train
from gon.utils.errors import GonError, escape_control_characters, translate_memory_errors

COMMANDS: list[Any] = [train, evaluate, prior, sample, interpolate, vary, explore, reconstruct]
COMMANDS += [encode, decode, inpaint, anomalies, compress, decompress, export, fit, render]
TYRO_CONFIG = tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone


def main(arguments: Sequence[str] | None = None) -> None:
    commands = {command.__name__: command for command in COMMANDS}
    description = "Gradient Origin Networks: generative models with no encoder."
    with command_context():
        tyro.extras.subcommand_cli_from_dict(
            commands, prog="gon", description=description, args=arguments, config=TYRO_CONFIG
        )


def parse_train_flags() -> dict[str, Any]:
    return tyro.cli(collect_train_flags, config=TYRO_CONFIG)


@contextlib.contextmanager
def command_context() -> Iterator[None]:
    """Configure the process, and report an error in the input as one line."""
    keep_freed_memory()
    # Idle OpenMP threads spin 30 times longer by default, which starves a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a file name
        sys.stdout.reconfigure(errors="backslashreplace")
    # TensorBoard's writer thread re-raises an OSError in the main thread, so report it only there.
    hook = threading.excepthook
    threading.excepthook = lambda args: isinstance(args.exc_value, OSError) or hook(args)
    try:
        with translate_memory_errors("--count or --size, or use --device cpu"):
            yield
    except BrokenPipeError:  # as in `gon ... | head`
        sys.stdout = None
    except (GonError, OSError) as error:
        sys.exit(f"gon: {escape_control_characters(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors, whose page faults take half of a step's time."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its maximum
