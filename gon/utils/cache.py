"""Values computed from a module's weights, cached until those change."""

import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# Outside the modules, so that they copy and pickle without it.
_cache: WeakKeyDictionary[nn.Module, tuple["Snapshot", Any]] = WeakKeyDictionary()


def get_cached[T](module: nn.Module, compute: Callable[[], T]) -> T:
    """`compute()`, cached for this module.

    The weights are compared by value: fused optimizers and edits through `.data` change them
    without touching their version counters.
    """
    tensors = _list_tensors(module)
    if module not in _cache or not _cache[module][0].matches(tensors):
        with torch.inference_mode(False), torch.no_grad():
            _cache[module] = Snapshot(tensors), compute()
    return _cache[module][1]


class Snapshot:
    """A copy of some tensors' values, to compare them with later."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.types = [(tensor.dtype, tensor.device) for tensor in tensors]
        self.buffers: list[bytearray] = []
        self.values: Tensor | None = None
        if any(tensor.is_cuda or tensor.dtype == torch.bfloat16 for tensor in tensors):
            self.values = torch.cat([tensor.flatten() for tensor in tensors])
        else:  # a bytearray compares by memcmp, several times as fast as torch.equal on a CPU
            self.buffers = [bytearray(_get_memory(tensor)) for tensor in tensors]

    def matches(self, tensors: list[Tensor]) -> bool:
        if self.types != [(tensor.dtype, tensor.device) for tensor in tensors]:
            return False
        if self.values is None:
            return all(map(operator.eq, self.buffers, map(_get_memory, tensors)))
        return torch.equal(self.values, torch.cat([t.detach().flatten() for t in tensors]))


def _get_memory(tensor: Tensor) -> memoryview:
    return tensor.contiguous().numpy(force=True).data


def _list_tensors(module: nn.Module) -> list[Tensor]:
    """Parameters and buffers. nn.Module's own iterators take longer than encoding one example."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    children = (child for child in module._modules.values() if child is not None)
    return [t for t in tensors if t is not None] + [t for c in children for t in _list_tensors(c)]
