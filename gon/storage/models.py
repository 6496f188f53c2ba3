"""Model files: safetensors, with a JSON header in their metadata."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gon.storage.migrations import Plain, Tensors, upgrade_model
from gon.utils.errors import GonError, format_items
from gon.utils.files import FORMAT, MODEL_FILE, open_atomic

LOADERS = {"gon": "gon.load", "siren": "`gon render` or gon.load_siren"}


def get_model_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path if path.is_file() or path.suffix == ".safetensors" else path / MODEL_FILE


def write_model(path: Path, header: Plain, tensors: Tensors) -> None:
    if path.suffix != ".safetensors":
        raise GonError(
            f"{path} is not a model file, so it is not replaced; use a .safetensors name"
        )
    tensors = {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    metadata = {"gon": json.dumps({"format": FORMAT, **header})}
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


@torch.inference_mode(False)  # tensors made in that mode could never take part in a gradient
def read_model(path: Path, kind: str) -> tuple[Plain, Tensors]:
    """The header and the tensors of a "gon" or a "siren", in the current format."""
    with safetensors.safe_open(path, "pt") as file:
        if "gon" not in (file.metadata() or {}):
            raise GonError("it is a safetensors file, but gon did not write it")
        header = json.loads(file.metadata()["gon"])
        if header["kind"] != kind:
            raise GonError(f"it holds a {header['kind'].upper()}; use {LOADERS[header['kind']]}")
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    return upgrade_model(header, tensors)


@contextlib.contextmanager
def build_without_weights() -> Iterator[None]:
    """Build modules with no storage, so that a header cannot allocate more than its file holds."""
    with torch.device("meta"), _SkipMetaInitialization():
        yield


def assign_weights(module: nn.Module, tensors: Tensors) -> None:
    check_shapes(module.state_dict(), tensors)
    parameters = dict(module.named_parameters())  # a buffer may hold infinities on purpose
    for name, tensor in tensors.items():
        if tensor.isnan().any() or (name in parameters and tensor.isinf().any()):
            raise GonError(f"it is damaged: {name} holds NaN or infinity")
    module.load_state_dict(tensors, assign=True)


def check_shapes(expected: Tensors, actual: Tensors) -> None:
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (expected, actual)]
    if mismatched := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise GonError(
            f"its tensors do not match its network, at {format_items(mismatched, 3)}; either it is "
            "damaged, or the code of its decoder has changed"
        )


class _SkipMetaInitialization(TorchFunctionMode):
    """torch initializes meta tensors in Python, which imports sympy and the compiler."""

    # A mode does not see the calls inside a function that it handles, so nn.init's are listed too.
    INITIALIZERS = (Tensor.uniform_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.INITIALIZERS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})
