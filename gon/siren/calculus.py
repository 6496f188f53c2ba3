"""Derivatives of any pointwise function, by autograd. Each can be differentiated again."""

from functools import partial

import torch
from torch import Tensor

from gon.utils.errors import GonError


def gradient(y: Tensor, coords: Tensor) -> Tensor:
    """The gradient of `y`, (...) or (..., C), computed pointwise from (..., axes) `coords`.

    The result is (..., axes) for one channel, and (..., C, axes) for several.

    Example:
        >>> coords = torch.tensor([[1.0, 2.0]], requires_grad=True)
        >>> y = coords.square().sum(1)
        >>> gon.gradient(y, coords).tolist(), gon.laplacian(y, coords).tolist()
        ([[2.0, 4.0]], [4.0])
    """
    if not (coords.requires_grad and y.requires_grad):
        raise GonError("call coords.requires_grad_() before computing y, outside torch.no_grad()")
    # Points do not interact, so the gradient of their sum holds each point's own.
    differentiate = partial(torch.autograd.grad, create_graph=True, materialize_grads=True)
    channels = y.reshape(*coords.shape[:-1], -1).unbind(-1)
    result = torch.stack([differentiate(x.sum(), coords)[0] for x in channels], -2).squeeze(-2)
    # A constant gradient has left the graph; attach it, so that its derivative is zero.
    return result if result.requires_grad else result + 0 * coords.sum()


def divergence(v: Tensor, coords: Tensor) -> Tensor:
    """The divergence, (..., 1) or (..., C), of a vector field (..., axes) or (..., C, axes)."""
    if v.shape[-1] != (count := coords.shape[-1]):
        raise GonError(f"a field over {count} axes has {count} components, not {v.shape[-1]}")
    terms = [gradient(v[..., axis], coords)[..., axis] for axis in range(count)]
    return torch.stack(terms).sum(0).reshape(*coords.shape[:-1], -1)


def laplacian(y: Tensor, coords: Tensor) -> Tensor:
    """The Laplacian of each channel of `y`, in its shape; see `gradient`."""
    return divergence(gradient(y, coords), coords).reshape(y.shape)
