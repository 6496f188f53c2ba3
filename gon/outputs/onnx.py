"""Exporting a trained encoder and decoder as ONNX graphs."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gon.model import BaseGON
from gon.utils.errors import GonError, require_extra
from gon.utils.files import open_atomic


@torch.no_grad()
def export_onnx(
    model: BaseGON, folder: str | Path, size: Sequence[int] | None = None
) -> list[Path]:
    """Write `encoder.onnx` and `decoder.onnx` to the directory `folder`, and return their paths.

    They match `model.encode` and `model.decode(latents, size)`, on float32 batches of any length.
    This needs the `onnx` extra, and a model with one inner step.

    Example:
        >>> [path.name for path in gon.export_onnx(model, "onnx")]
        ['encoder.onnx', 'decoder.onnx']
    """
    if model.config.inner_steps > 1:
        raise GonError("ONNX has no autograd, so a model with --inner-steps cannot be exported")
    with require_extra("onnx"):
        import onnxscript  # noqa: F401

    model = copy.deepcopy(model).cpu().float().eval()
    model.prior, size = None, model.get_output_size(1, size)
    model.decoder.freeze()
    origin = model.decoder.get_frozen_origin(model.config.size)

    def encode(images: Tensor) -> Tensor:
        return model.bottleneck(model.encoder.step_from_origin(origin, model.standardise(images)))

    paths = [Path(folder, name).expanduser() for name in ("encoder.onnx", "decoder.onnx")]
    _export(paths[0], model, encode, model.config.shape, "images", "latents")
    decode = partial(model.predict, size=size)
    _export(paths[1], model, decode, [model.layout.dim], "latents", "images")
    return paths


def _export(path: Path, model: Any, forward: Any, shape: Any, source: str, result: str) -> None:
    model.forward = forward
    options: Any = {"input_names": [source], "output_names": [result], "verbose": False}
    example = torch.zeros(2, *shape)
    program: Any = torch.onnx.export(model, (example,), dynamic_shapes=[{0: "batch"}], **options)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    with open_atomic(path) as file:
        file.write(proto.SerializeToString())
