"""Settings. Each is declared once: a field made by `option` is also a keyword and a flag."""

import dataclasses
import difflib
import inspect
import math
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gon.utils.errors import (
    GonError,
    UnknownOption,
    check_choice,
    check_example,
    format_option,
    format_shape,
)

Count = Annotated[int, msgspec.Meta(ge=1)]
SmallCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e300)]
Scales = float | tuple[float, ...]
Origin = Literal["shared", "autograd"]
Framing = Literal["stretch", "crop", "pad"]
Options = Mapping[str, Any]
"""The keywords that a user passed, each named for a field of one of these dataclasses."""

PER_AXIS_FIELDS = ("size", "grid", "anchors")
DEVICE_HELP = "cpu, cuda or cuda:N. Default: a GPU if there is one."


def option(default: Any, description: str) -> Any:
    """A field that users may set. In `gon.train`, the preset replaces its default."""
    return dataclasses.field(default=default, metadata={"help": description})


def serialize(settings: Any) -> Any:
    """Convert dataclasses to the dicts, lists, numbers and strings that files hold."""
    return msgspec.to_builtins(settings, enc_hook=str)


def deserialize[T](plain: Any, cls: type[T]) -> T:
    """The inverse of `serialize`, which validates every field."""
    return msgspec.convert(
        plain, cls, strict=False, dec_hook=lambda to, x: to(x) if to is Path else x
    )


def _convert(field: dataclasses.Field, value: Any) -> Any:
    if dataclasses.is_dataclass(value) or (value is None and field.default is None):
        return value
    value, declared = _to_python(value), typing.cast(type, field.type)
    if field.name in PER_AXIS_FIELDS and isinstance(value, int):
        value = [value]
    if declared == str | None and not isinstance(value, str | None):  # such as a column's index
        value = str(value)
    for member in (declared, *typing.get_args(declared)):
        if typing.get_origin(member) is Literal:
            check_choice(field.name, value, typing.get_args(member))
    try:
        return deserialize(value, declared)
    except msgspec.ValidationError as error:
        raise GonError(f"{format_option(field.name)} cannot be {value!r}: {error}") from None


def _to_python(value: Any) -> Any:
    """Convert NumPy's and torch's numbers to Python's."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], str)):
        return [_to_python(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class Validated:
    """A dataclass that converts each field to its declared type, or raises an error naming it."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _convert(field, getattr(self, field.name)))


@dataclass(frozen=True)
class Conventions(Validated):
    """How a model's training data was stored. Later inputs are read the same way."""

    framing: Framing = "stretch"
    frames_only_files: bool = False  # format 1 crops or pads image files, and stretches arrays
    background: float | None = None  # that transparent images were composited over
    bits: int | None = None
    gaps: bool = False
    missing: float | None = None
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    # Version 1 sorts file names as text, ignores split directories and reads an evenly spaced
    # first column as ids. Runs that started with it need it to resume; new runs set 2.
    reader_version: int = 1


@dataclass(frozen=True)
class ModelConfig(Validated):
    """Everything that defines a model, except its weights."""

    shape: tuple[Count, ...]  # channels, then one to three axes
    latent_dim: Count = option(32, "Dimensions of an example's latent.")
    width: Count = option(256, "Units in a layer of the decoder.")
    depth: Count = option(4, "Layers in the decoder.")
    decoder: str = option("siren", "siren, trunk, conv, or the name of your own gon.Decoder.")
    grid: tuple[Count, ...] = option((1,), "Latent cells along each axis. 1 is a global latent.")
    global_dim: NonNegative = option(0, "Global dimensions of a trunk's latent, beside its grid.")
    native: bool = option(False, "Train on crops, and keep each input at its own resolution.")
    anchors: tuple[NonNegative, ...] = option((0,), "A SIREN's anchors per axis; 0 is every point.")
    frequency: Positive = option(4.0, "The first layer's highest initial frequency.")
    join: Literal["every", "first"] = "every"  # the SIREN layers that receive the latent
    patch: Count = option(4, "Points along each axis of a trunk's patches.")
    global_patch: Count = 8  # patch and width of the global level's trunk, if there are two levels
    global_width: Count = 32
    global_rate: float = 8.0  # relative learning rates of a trunk's bases; 0 freezes one
    cell_rate: float = 1.0
    loss: str = option("mse", "mse, l1 or bce. The model keeps it, and encodes with it.")
    overshoot: float = 1.0  # the training weight of error that clamping removes
    step_scale: Positive = option(1 / 128, "The size of the gradient step that gives the latent.")
    inner_steps: SmallCount = option(1, "Gradient steps that make a latent. Default: 1.")
    bottleneck: str = option("plain", "What follows the gradient step: plain or variational.")
    noise: Positive = option(0.25, "The standard deviation of a variational GON's likelihood.")
    quality: NonNegative = option(0, "Train a codec: 1 gives the smallest files, and 5 the best.")
    rate_width: Count = 128  # of a codec's entropy model
    # The decoder works on (data - centre) / spread. Each is a scalar, per channel or per column.
    centre: Scales = 0.0
    spread: Positive | tuple[Positive, ...] = 1.0
    low: Scales = 0.0  # the data's range, for images and PSNR
    high: Scales = 1.0
    bounded: bool = True  # whether results are clamped to that range, as pixels are
    conventions: Conventions = Conventions()
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(self.shape) <= 4:
            raise GonError(f"shape is channels, then 1 to 3 axes, not {format_shape(self.shape)}")
        check_example(self.shape, "the model")
        for name in ("centre", "spread", "low", "high"):
            counts = self.shape[0], math.prod(self.shape)
            if isinstance(value := getattr(self, name), tuple) and len(value) not in counts:
                raise GonError(f"{name} takes one number, one per channel, or one per value")
        if self.bounded and not (isinstance(self.low, float) and isinstance(self.high, float)):
            raise GonError("with bounded=True, low and high take one number each")
        for name in ("grid", "anchors"):
            object.__setattr__(self, name, per_axis(name, getattr(self, name), len(self.size)))
        if any(self.anchors) and (min(self.anchors) < 1 or self.decoder != "siren"):
            raise GonError(
                f"{format_option('anchors')} needs --decoder siren and a count above 0 for every "
                f"axis, not {format_shape(self.anchors)} with --decoder {self.decoder}"
            )
        codec_parts = self.decoder == "cosine", self.bottleneck == "rounded", self.quality > 0
        if any(codec_parts) and not all([*codec_parts, self.loss == "mse", self.inner_steps == 1]):
            raise GonError(
                f"a codec needs {format_option('quality')}, and is incompatible with --decoder, "
                "--bottleneck, --loss and --inner-steps"
            )

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[1:]


@dataclass(frozen=True)
class SignalConfig(Validated):
    """Everything that defines a SIREN of one signal, except its weights."""

    shape: tuple[int, ...]
    width: int
    depth: int
    frequency: float
    centre: Scales
    spread: Scales
    low: Scales
    high: Scales
    bounded: bool = True
    conventions: Conventions = Conventions()


@dataclass(frozen=True)
class Schedule(Validated):
    """How to optimize any network. A run ends at whichever limit comes first."""

    lr: Positive = option(1e-3, "The peak learning rate.")
    steps: Count | None = option(None, "Train for this many steps.")
    max_seconds: Positive | None = option(None, "Train for this long, not counting finalization.")
    optimizer: Literal["muon", "adam"] = option("muon", "muon (with Adam for biases) or adam.")
    decay: bool = True  # whether the learning rate warms up and decays
    seed: NonNegative = option(0, "Determines the initial weights and every batch. Default: 0.")
    steady_steps: Count | None = None  # after these, the learning rate is at most inverse in step
    weight_decay: float = 0.0  # decoupled, on the matrices that Muon updates
    compile: Literal["auto", "on", "off"] = option("auto", "auto compiles only long runs.")
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "auto uses bfloat16 where the hardware has it."
    )
    cuda_graph: Literal["auto", "off"] = option("auto", "auto replays a GPU step as a CUDA graph.")

    def override(self, options: Options) -> "Schedule":
        """Apply `options`, in which either limit on the run's length replaces both."""
        has_limit = "steps" in options or "max_seconds" in options
        limits = {"steps": None, "max_seconds": None} if has_limit else {}
        return apply_overrides(self, {**limits, **options})


@dataclass(frozen=True)
class Recipe(Validated):
    """What a GON's training step sees, and what its run fits afterward."""

    batch_size: Count = option(64, "Examples in a step, over all ranks.")
    origin: Origin = option("shared", "shared is the fast path; autograd is the reference form.")
    points: Count | None = option(None, "Score only this many random points of each cell.")
    window: Count | None = None  # train on random crops of at most this many cells per axis
    every: Count = 1  # see GON.loss
    flip: bool = option(False, "Mirror examples along their last axis at random.")
    shift: NonNegative = option(0, "Translate examples by up to this many points at random.")
    shift_fraction: float = 1.0  # of the examples in a batch
    masks: bool = option(False, "Hide random parts of the input, to learn to fill gaps.")
    prior: str | None = option("mixture", "For sampling: gaussian, mixture, flow or normal.")
    prior_seconds: Positive | None = option(None, "How long a flow trains. Default: up to 120.")
    checkpoint_every: Count | None = option(None, "Steps between checkpoints. Default: 30 s.")


@dataclass(frozen=True)
class Settings:
    """A run's resolved configuration."""

    model: ModelConfig
    recipe: Recipe
    schedule: Schedule

    def override(self, options: Options) -> "Settings":
        model, recipe = apply_overrides(self.model, options), apply_overrides(self.recipe, options)
        return Settings(model, recipe, self.schedule.override(options))


@dataclass(frozen=True, kw_only=True)
class Reading(Validated):
    """How to read an input."""

    data_root: Path | None = option(None, "Named datasets' directory. Default: $GON_DATA_ROOT.")
    layout: str | None = option(None, "An array's axes, such as NHWC, NCL or NDHW.")
    key: str | None = option(None, "Which array of an .npz file, or part of a Dataset's items.")
    gaps: bool = option(False, "NaN marks missing values.")
    missing: float | None = option(None, "This value, such as -9999, marks missing values.")
    label_column: str | None = option(None, "A table's labels: a column name or index, or none.")
    id_column: str | None = option(None, "A table's ids: a column name or index, or none.")
    header: bool | None = option(None, "Whether a table has a header row, if that is ambiguous.")
    decimal: Literal[".", ","] | None = option(None, "A table's decimal mark, if it is ambiguous.")
    skip_broken: bool = option(False, "Skip image files that cannot be read.")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Validated):
    """The options of `gon.train` that are no part of its resolved settings."""

    preset: Literal["quick", "tuned", "paper"] | None = option(
        None, "quick (the default for mnist-sample), tuned (for other data) or paper."
    )
    resume: bool = option(False, "Continue from the run directory's last checkpoint, if any.")
    force: bool = option(False, "Let --resume replace a prior or calibration of other data.")
    init: Path | None = option(None, "Start from the architecture and weights of this run.")
    device: str = option("auto", DEVICE_HELP)
    size: tuple[Count, ...] | None = option(None, "The training size, for all axes or for each.")
    framing: Framing | None = option(None, "How to reach that aspect ratio. Default: stretch.")
    scaling: Literal["auto", "channel", "column"] = option("auto", "What gets its own scale.")
    variational: bool = option(False, "Short for --bottleneck variational.")


@dataclass(frozen=True, kw_only=True)
class FitOptions(Validated):
    """The options of `gon.fit`, beside those of its schedule."""

    device: str = option("auto", DEVICE_HELP)
    batch_size: Count | None = option(None, "Points in a step.")
    supervise: Literal["values", "gradient", "laplacian"] = option("values", "What to compare.")
    layout: str | None = option(None, "An array's axes, such as HW, HWC, L or DHW.")
    size: tuple[Count, ...] | None = option(None, "Resample the signal to this size first.")
    width: Count = option(128, "Units in a layer. Default: 128.")
    depth: Count = option(4, "The number of sine layers. Default: 4.")
    frequency: Positive | None = option(None, "The first layer's frequency. Default: by size.")


def collect_options(*types: Any) -> dict[str, dataclasses.Field]:
    """The fields of these dataclasses that users may set, by name."""
    return {f.name: f for cls in types for f in dataclasses.fields(cls) if f.metadata}


TRAIN_OPTIONS = collect_options(RunOptions, Schedule, ModelConfig, Recipe, Reading)
FIT_OPTIONS = collect_options(FitOptions, Schedule)


def parse_options(keywords: Options, fields: Mapping[str, dataclasses.Field]) -> dict[str, Any]:
    """Validate `keywords` against `fields`, and drop those that are None."""
    for name in keywords.keys() - fields.keys():
        (closest,) = difflib.get_close_matches(name, fields, n=1, cutoff=0)
        raise UnknownOption(f"unknown option {name!r}; the closest is {closest!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    return {name: _convert(fields[name], value) for name, value in given.items()}


def document_options[F: Callable](fields: Mapping[str, dataclasses.Field]) -> Callable[[F], F]:
    """Append the descriptions of `fields` to a function's docstring, for `help`."""

    def decorate(function: F) -> F:
        lines = (f"    {name}: {field.metadata['help']}" for name, field in fields.items())
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return function

    return decorate


def apply_overrides[T](settings: T, options: Options) -> T:
    """Replace each field of the dataclass `settings` that `options` names."""
    names = vars(settings).keys() & options.keys()
    return replace(settings, **{name: options[name] for name in names})  # type: ignore[type-var]


def per_axis(name: str, value: int | Sequence[int], axis_count: int) -> tuple[int, ...]:
    """Broadcast the option `name` from one number, or one per axis, to `axis_count` numbers."""
    plain = _to_python(value)
    numbers = tuple(map(operator.index, plain if isinstance(plain, list) else [plain]))
    if len(numbers) not in (1, axis_count):
        raise GonError(
            f"{format_option(name)} takes one number or {axis_count}, not {len(numbers)}"
        )
    return numbers * (axis_count // len(numbers))
