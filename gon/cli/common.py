"""Arguments and helpers that the commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from tyro.conf import Positional, arg, configure

import gon
from gon.config import DEVICE_HELP, Reading
from gon.utils.errors import escape_control_characters
from gon.utils.files import SIGNAL_FILES

Run = Annotated[Positional[Path], arg(metavar="RUN", help="A run directory, or a model file.")]
Inputs = Annotated[tuple[str, ...], arg(metavar="INPUT", help="A dataset, a directory or files.")]
Out = Annotated[str, arg(metavar="PATH")]  # a Path would drop a directory's trailing slash
SignalOut = Annotated[Out, arg(help="A preview (.png, .gif), .npy, .csv, .tif, or a directory/.")]
Size = Annotated[tuple[int, ...], arg(help="The output size: H W, or that of the longest axis.")]
Force = Annotated[bool, arg(help="Replace an existing file, unless it is data or a model.")]
Refine = Annotated[int, arg(help="L-BFGS steps on each latent.")]
Seed = Annotated[int | None, arg(help="The same seed gives the same result.")]
Count = Annotated[int | None, arg(help="Use only this many inputs.")]
Device = Annotated[str, arg(help=DEVICE_HELP)]


@configure(arg(name=""))
class Data(NamedTuple):
    inputs: Positional[Inputs] = ()
    reading: Reading = Reading()


@configure(arg(name=""))  # list these with the command's own flags
@dataclass(frozen=True, kw_only=True)
class Args:
    run: Run
    force: Force = False
    device: Device = "auto"

    def check_output(self, out: str, inputs: Any, suffixes: Sequence[str] = SIGNAL_FILES) -> Path:
        return gon.outputs.guard.check_output_path(out, suffixes, self.run, inputs, self.force)


@configure(arg(name=""))
@dataclass(frozen=True, kw_only=True)
class RenderArgs(Args):
    out: SignalOut
    size: Size = ()

    def load(self, inputs: Any = ()) -> tuple["gon.GON", Path]:
        return gon.load(self.run, self.device), self.check_output(self.out, inputs)

    def check_count(self, out: Path, model: "gon.GON", count: int, input_size: Any) -> Any:
        """Return the output size, if `out` and one batch can hold `count` signals."""
        size = model.get_output_size(count, gon.data.resolve_size(self.size, input_size))
        gon.outputs.writing.check_capacity(out, model, count, [size])
        return size

    def save(self, out: Path, network: Any, batches: Any, **options: Any) -> None:
        """A preview is enlarged only if --size is omitted."""
        gon.outputs.writing.save_signals(out, batches, network.config, not self.size, **options)
        print_lines(out)


def print_lines(*lines: object) -> None:
    print(*(escape_control_characters(str(line)) for line in lines), sep="\n")
