"""The encoder of a Gradient Origin Network: a gradient step from the zero latent.

Bond-Taylor and Willcocks (2021), https://arxiv.org/abs/2007.02798.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gon.config import ModelConfig, Origin
from gon.decoders import Decoder, GridDecoder, SharedOrigin
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.utils.errors import GonError

INITIAL_GAIN = 0.3  # of a later inner step, relative to the first
LBFGS_HISTORY = 10


def mean_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """One loss per example: (N, ...) to (N,)."""
    if prediction.shape != target.shape:
        raise GonError(
            f"the decoder returned {tuple(prediction.shape)} for targets of {tuple(target.shape)}"
        )
    return (prediction - target).square().flatten(1).mean(1)


def origin_latent(
    decoder: Callable[[Tensor], Tensor],
    target: Tensor,
    latent_dim: int,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = mean_squared_error,
    scale: float = 1.0,
) -> Tensor:
    """The definition of a GON's latent, for any decoder and any loss.

        z = -scale * grad_z loss(decoder(z), target)   at z = 0

    While gradients are enabled, z is differentiable in the decoder's weights, so a loss on
    `decoder(z)` trains through it.

    Args:
        decoder: A function from (N, latent_dim) to whatever `loss` compares with `target`.
        target: (N, ...).
        latent_dim: Dimensions of a latent.
        loss: Returns one value per example, so that a latent never depends on its batch.
        scale: The step size.

    Returns:
        (N, latent_dim).

    Example:
        >>> decoder, targets = torch.nn.Linear(4, 100), torch.rand(8, 100)
        >>> z = gon.origin_latent(decoder, targets, latent_dim=4, scale=10)
        >>> (decoder(z) - targets).square().mean().backward()
    """
    is_training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        target = target.clone() if target.is_inference() else target
        origin = target.new_zeros(len(target), latent_dim, requires_grad=True)
        losses = loss(decoder(origin), target)
        if losses.shape != (len(target),):
            raise GonError(f"loss must return one value per example, not {tuple(losses.shape)}")
        (gradient,) = torch.autograd.grad(losses.sum(), origin, create_graph=is_training)
    return -scale * gradient


class OriginEncoder(nn.Module):
    """Gradient steps from the zero latent. Its only weights are the sizes of any later steps."""

    def __init__(self, config: ModelConfig, loss: Loss) -> None:
        super().__init__()
        self.loss, self.step_scale = loss, config.step_scale
        self.gains = nn.ParameterList(torch.full((config.inner_steps - 1,), INITIAL_GAIN).unbind())

    def forward(
        self,
        decoder: Decoder,
        targets: Tensor,
        origin: Origin = "shared",
        backend: Backend = Backend(),
        every: int = 1,
    ) -> Tensor:
        """Normalized (N, C, *size) to (N, K). One example in `every` takes the later steps."""
        if origin == "shared" and not torch.is_grad_enabled():
            latents = self.step_from_origin(decoder.get_frozen_origin(targets.shape[2:]), targets)
        elif origin == "shared" and isinstance(decoder, GridDecoder):
            latents = backend.run(_step_from_shared_origin, self, decoder, targets, backend.dtype)
        else:
            latents = self._step_by_autograd(decoder, targets, 0.0)
        if not self.gains:
            return latents
        moved, targets = latents[::every], targets[::every]
        for gain in self.gains:
            moved = moved + gain * self._step_by_autograd(decoder, targets, moved)
        return latents.slice_scatter(moved, step=every)

    def step_from_origin(self, origin: SharedOrigin, targets: Tensor) -> Tensor:
        """The fast path. Every example starts at zero, so one decoder pass serves them all."""
        return -self.step_scale * origin.pullback(self.loss.gradient(origin.output, targets))

    def _step_by_autograd(self, decoder: Decoder, targets: Tensor, start: Tensor | float) -> Tensor:
        layout = decoder.layout.for_size(targets.shape[2:])
        return origin_latent(
            lambda step: decoder(layout.unflatten(start + step)),
            targets,
            layout.dim,
            loss=lambda output, target: self.loss.pointwise(output, target).flatten(1).sum(1),
            scale=self.step_scale,
        )


def _step_from_shared_origin(
    encoder: OriginEncoder, decoder: Decoder, targets: Tensor, dtype: torch.dtype | None
) -> Tensor:
    with torch.autocast(targets.device.type, enabled=False):  # only the layers compute in `dtype`
        origin = decoder.shared_origin(decoder.layout.for_size(targets.shape[2:]), dtype)
        return encoder.step_from_origin(origin, targets)


def refine_latents(
    compute_errors: Callable[[Tensor], Tensor], latents: Tensor, steps: int
) -> Tensor:
    """Run L-BFGS on each row of `latents` (N, K), to lower its non-negative error (N,).

    A step that raises a row's error is rejected, and that row's next step is halved.
    """

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            errors = compute_errors(points)
            return errors.detach()[:, None], torch.autograd.grad(errors.sum(), points)[0]

    errors, gradient = evaluate(latents)
    # Polyak's step size, for an error that can be lowered by a fifth.
    scale = _divide(0.2 * errors, _dot(gradient, gradient))
    damping = torch.ones_like(scale)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=LBFGS_HISTORY)
    for _ in range(steps):
        # The two-loop recursion multiplies the gradient by the estimated inverse Hessian.
        direction, alphas = gradient, []
        for step, change, curvature in reversed(history):
            alphas.append(_divide(_dot(step, direction), curvature))
            direction = direction - alphas[-1] * change
        direction = scale * direction
        for (step, change, curvature), alpha in zip(history, reversed(alphas)):
            direction = direction + (alpha - _divide(_dot(change, direction), curvature)) * step

        step = -damping * direction
        new_errors, new_gradient = evaluate(latents + step)
        change = new_gradient - gradient
        curvature = _dot(step, change)
        history.append((step, change, curvature))
        scale = torch.where(curvature > 0, _divide(curvature, _dot(change, change)), scale)
        is_better = new_errors < errors
        latents = torch.where(is_better, latents + step, latents)
        gradient = torch.where(is_better, new_gradient, gradient)
        errors = torch.where(is_better, new_errors, errors)
        damping = torch.where(is_better, 1.0, damping / 2)
    return latents


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0.0)
