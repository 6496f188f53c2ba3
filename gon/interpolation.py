"""Paths through latent space. Decode what they return with `model.render`."""

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from gon.model import BaseGON
from gon.utils.errors import GonError, check_choice, check_count, check_output, format_option
from gon.utils.pca import compute_pca

SAMPLE_COUNT = 2048  # from which a prior's mean and principal axes are estimated

Method = Literal["linear", "spherical"]
PathMethod = Method | Callable[[Tensor, Tensor, int], Tensor]


def interpolate(start: Tensor, end: Tensor, steps: int = 16, method: Method = "linear") -> Tensor:
    """The (steps, ..., K) latents from `start` to `end`, which are (..., K) and are included.

    It does not use the model, so it gives a cross-fade; `GON.interpolate` gives a morph.
    A spherical path turns at a constant rate while its length changes linearly. It suits only
    normally distributed latents, such as a variational model's. Where no plane of rotation is
    defined (equal, opposite or zero latents), it is the straight line.

    Example:
        >>> z = model.encode(images)
        >>> model.render(gon.interpolate(z[0], z[1], steps=16)).shape
        torch.Size([16, 1, 28, 28])
    """
    _check_ends(start, end, steps)
    check_choice("method", method, get_args(Method))
    times = torch.linspace(0, 1, steps, dtype=torch.float64).view(-1, *[1] * start.ndim)
    times, first, last = times.to(start.device), start.double(), end.double()
    points = first.lerp(last, times)
    if method == "spherical":
        lengths = first.norm(dim=-1, keepdim=True), last.norm(dim=-1, keepdim=True)
        first, last = first / lengths[0].clamp_min(1e-150), last / lengths[1].clamp_min(1e-150)
        cosine = (first * last).sum(-1, keepdim=True)
        has_plane = (cosine.abs() < 1 - 1e-9) & (lengths[0] * lengths[1] > 0)
        angle = cosine.where(has_plane, 0).acos()
        direction = (
            ((1 - times) * angle).sin() * first + (times * angle).sin() * last
        ) / angle.sin()
        points = (direction * lengths[0].lerp(lengths[1], times)).where(has_plane, points)
    return torch.cat([start[None], points[1:-1].to(start.dtype), end[None]])


def morph(model: BaseGON, start: Tensor, end: Tensor, steps: int) -> Tensor:
    """See `GON.interpolate`."""
    _check_ends(start, end, steps)
    if not (start.isfinite().all() and end.isfinite().all()):
        raise GonError("start and end must be latents with no NaN or infinity")
    if model.config.native:  # its prior models only tiles
        return interpolate(start, end, steps)
    if start.shape != (expected := (model.layout.dim,)):
        raise GonError(f"start and end must be latents of {expected}, not {tuple(start.shape)}")
    ends = torch.stack([start, end]).to(model.new_zeros(0))
    try:
        prior = model.get_prior()
    except GonError:
        warnings.warn("without a prior, a morph is a cross-fade; call gon.fit_prior", stacklevel=3)
        return interpolate(start, end, steps)
    from gon.graph_paths import find_graph_path  # SciPy is slow to import

    latents = find_graph_path(model, prior, ends, steps)
    return torch.cat([start[None], latents[1:-1].to(start), end[None].to(start)])


def path(
    latents: Tensor, steps: int = 16, method: PathMethod = "linear", loop: bool = False
) -> Tensor:
    """The (frames, K) latents of a path through the (N, K) `latents`, with each of those once.

    Each segment has `steps` latents, including its ends. `method` is linear, spherical, or
    `model.interpolate` for morphs. With `loop`, the path returns to its first latent.
    """
    if len(latents) < 2:
        raise GonError(f"a path needs at least two inputs, not {len(latents)}")
    check_output(steps * len(latents), latents.shape[1:])
    keyframes = torch.cat([latents, latents[:1]]) if loop else latents
    segments = [_make_segment(*ends, steps, method)[:-1] for ends in pairwise(keyframes)]
    return torch.cat(segments if loop else [*segments, latents[-1:]])


def corners(latents: Tensor, steps: int = 8, method: PathMethod = "linear") -> Tensor:
    """The (steps * steps, K) latents of a square, by rows, with `method` as for `path`.

    `latents` are its top left, top right, bottom left and bottom right corners.
    """
    if len(latents) != 4:
        raise GonError(f"a grid of corners needs four inputs, not {len(latents)}")
    check_output(steps * steps, latents.shape[1:])
    top, bottom = (_make_segment(left, right, steps, method) for left, right in latents.split(2))
    columns = [_make_segment(start, end, steps, method) for start, end in zip(top, bottom)]
    return torch.stack(columns, 1).flatten(0, 1)


def variations(
    model: BaseGON, latent: Tensor, count: int = 16, strength: float = 0.4, seed: int | None = None
) -> Tensor:
    """(count, K) latents around the (K,) `latent` z: m + sqrt(1 - s^2) (z - m) + s (sample - m).

    m is the prior's mean, and s is `strength`, from 0 (z itself) to 1 (independent samples).
    """
    if not 0 <= strength <= 1:
        raise GonError(f"{format_option('strength')} must be between 0 and 1, not {strength}")
    mean, samples = _compute_mean(model), model.complete_latents(model.sample_latents(count, seed))
    latent = model.complete_latents(latent[None])[0]
    return mean + (1 - strength**2) ** 0.5 * (latent - mean) + strength * (samples - mean)


def relabel(
    model: BaseGON, latent: Tensor, source: int | str, target: int | str, steps: int = 16
) -> Tensor:
    """(steps, K) latents from the (K,) `latent`, along label `target`'s mean minus `source`'s."""
    latent = model.complete_latents(latent[None])[0]
    offset = _compute_mean(model, target) - _compute_mean(model, source)
    return interpolate(latent, latent + offset, steps)


def directions(model: BaseGON, count: int = 8) -> Tensor:
    """Up to `count` principal axes of the prior, as (count, K), each one standard deviation long.

    Example:
        >>> z = model.encode(images[:1]) + 2 * gon.interpolation.directions(model)[0]
    """
    check_count("count", count)
    samples, layout = model.get_prior().outline().sample(SAMPLE_COUNT, seed=0), model.layout
    pca = compute_pca(samples[:, : layout.leading_dim], count)
    offsets = pad(pca.axes * pca.deviations[:, None], [0, layout.dim - layout.leading_dim])
    plus, minus = (model.complete_latents(samples.mean(0) + sign * offsets) for sign in (1, -1))
    return (plus - minus) / 2


def _check_ends(start: Tensor, end: Tensor, steps: int) -> None:
    check_count("steps", steps, minimum=2)
    check_output(steps, start.shape)
    if start.shape != end.shape:
        raise GonError(f"the ends differ in shape: {tuple(start.shape)} and {tuple(end.shape)}")


def _make_segment(start: Tensor, end: Tensor, steps: int, method: PathMethod) -> Tensor:
    return method(start, end, steps) if callable(method) else interpolate(start, end, steps, method)


def _compute_mean(model: BaseGON, label: int | str | None = None) -> Tensor:
    samples = model.get_prior().outline().sample(SAMPLE_COUNT, seed=0, label=label)
    return model.complete_latents(samples.mean(0, keepdim=True))[0]
