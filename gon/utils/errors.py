"""What the library raises, and the limits on its input."""

import contextlib
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

MAX_EXAMPLE_VALUES = 2**26  # one training example: 4,096 x 4,096 x 4
MAX_SIGNAL_VALUES = 2**28  # one signal to fit: 89 megapixels in color
MAX_BATCH_VALUES = 2**29
MAX_OUTPUT_VALUES = 2**32  # all that one call returns: 16 GiB of float32
MAX_OUTPUT_POINTS = 2**28  # one decoded signal or image: 16,384 x 16,384
MAX_PARAMETERS = 2**29
MAX_DEPTH = 1024
HOST_MEMORY_ERRORS = "can't allocate memory|not enough memory"  # torch's, on POSIX and on Windows


class GonError(ValueError):
    """An error in the input or the options. The message names the cause and the file or flag."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class Diverged(GonError):
    """The training loss diverged. The run directory keeps the best state before that."""


class UnknownOption(GonError, TypeError):
    """A keyword that the call does not take."""


def escape_control_characters(text: str) -> str:
    """Keep a file name or a label from sending escape sequences to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_items(items: Sequence[str], max_count: int = 5) -> str:
    text = ", ".join(item if len(item) <= 200 else f"{item[:200]}..." for item in items[:max_count])
    return text + f" and {len(items) - max_count:,} more" * (len(items) > max_count)


def format_option(name: str) -> str:
    """A setting as both the API and the command line spell it."""
    return f"{name} (--{name.replace('_', '-')})"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def summarize_error(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise GonError(f"{format_option(name)} must be one of {', '.join(choices)}, not {value!r}")


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if value < minimum:
        raise GonError(f"{format_option(name)} must be at least {minimum}, not {value}")


def check_size(size: Sequence[int]) -> None:
    if min(size) < 1:
        raise GonError(f"{format_option('size')} must be above 0, not {format_shape(size)}")
    if math.prod(size) > MAX_OUTPUT_POINTS:
        raise GonError(
            f"--size {format_shape(size)} exceeds the limit of {MAX_OUTPUT_POINTS:,} points"
        )


def check_example(shape: Sequence[int], source: str, limit: int = MAX_EXAMPLE_VALUES) -> None:
    if min(shape) < 1:
        raise GonError(f"{format_option('size')} must be above 0, not {format_shape(shape[1:])}")
    if math.prod(shape) > limit:
        raise GonError(
            f"{source}: an example of {format_shape(shape)} exceeds the limit of "
            f"{limit:,} values; lower --size"
        )


def check_network(width: int, depth: int, inputs: int) -> None:
    if depth > MAX_DEPTH or depth * width * (width + inputs) > MAX_PARAMETERS:
        raise GonError(
            f"the network exceeds the limit of {MAX_PARAMETERS:,} weights and {MAX_DEPTH:,} "
            "layers; lower --width, --depth or --latent-dim"
        )


def check_output(count: int, shape: Sequence[int]) -> None:
    if count * math.prod(shape) > MAX_OUTPUT_VALUES:
        raise GonError(
            f"{count:,} outputs of {format_shape(shape)} exceed the limit of {MAX_OUTPUT_VALUES:,} "
            "values a call; lower --count, --steps or --size"
        )


@contextlib.contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix a GonError with `subject`, unless its message names it."""
    try:
        yield
    except GonError as error:
        is_named = str(subject) in str(error)
        raise GonError(str(error) if is_named else f"{subject}: {error}") from error


@contextlib.contextmanager
def translate_memory_errors(options: str) -> Iterator[None]:
    """Turn running out of memory, on the GPU or the host, into advice on what to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_gpu = "out of memory" in str(error)
        if is_gpu or isinstance(error, MemoryError) or re.search(HOST_MEMORY_ERRORS, str(error)):
            raise GonError(f"out of {'GPU ' * is_gpu}memory; lower {options}") from error
        raise


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        # The marker in setup.cfg makes the extra install nothing on these versions.
        if error.name == "constriction" and sys.version_info >= (3, 15):
            major, minor = sys.version_info[:2]
            raise GonError(
                f"the codec needs constriction, which has no build for Python {major}.{minor}; "
                f'use Python 3.14, and in the checkout, run: pip install ".[{extra}]"'
            ) from error
        raise GonError(
            f'this needs the {extra} extra; in the checkout, run: pip install ".[{extra}]"'
        ) from error
