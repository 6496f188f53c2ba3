"""The interface of a decoder. Only `forward` has no default."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gon.config import ModelConfig, Recipe, Settings
from gon.decoders.defaults import Problem, choose_generic_settings
from gon.latents import Layout
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.utils.cache import get_cached
from gon.utils.coordinates import resample
from gon.utils.errors import MAX_PARAMETERS, GonError, format_option
from gon.utils.registry import Registry

LoadBatches = Callable[[int], Iterable[Tensor]]


class SharedOrigin(NamedTuple):
    """The decoder f at the zero latent, which is the same for every example.

    There, the gradient of any pointwise loss L is J^T L'(f(0), x), for the Jacobian J = df/dz.
    """

    output: Tensor  # f(0), as (1, C, *size)
    pullback: Callable[[Tensor], Tensor]  # J^T, from (N, C, *size) to (N, K)


class Decoder(Registry, nn.Module, option="decoder"):
    """The base class of decoders. A subclass with a name works in `gon.train` and `gon.load`.

    A subclass builds its layers from `config`, and defines `forward`. Its output is the data
    normalized to a mean of 0 and a standard deviation of 0.3, so it needs no final sigmoid. It must
    be twice differentiable, and treat examples independently: no BatchNorm, and no dropout.

    Args:
        config: The model's settings, such as `shape`, `latent_dim`, `width` and `depth`.

    Example:
        >>> class Linear(gon.Decoder, name="linear"):
        ...     def __init__(self, config):
        ...         super().__init__(config)
        ...         self.layer = torch.nn.Linear(config.latent_dim, math.prod(config.shape))
        ...
        ...     def forward(self, latents):
        ...         return self.layer(latents).unflatten(1, self.config.shape)
        >>> gon.GON((1, 28, 28), decoder="linear").encode(images).shape
        torch.Size([8, 32])
    """

    supports_autocast = False  # whether `forward` may train in bfloat16
    supports_compile = False  # whether `score` may pass through torch.compile
    unit_range = False  # whether it decodes data that is scaled to [0, 1]
    receptive_radius = 1  # in cells
    backward_chunk_values = 2**13  # decoded at a time on a CPU, if a backward pass follows

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.layout = config, Layout.from_config(config)
        self.check_layout()
        cell_values = math.prod(config.shape) // self.layout.cell_count
        if cell_values * self.layout.cell_dim * len(self.layout.neighbors) > MAX_PARAMETERS:
            raise GonError(
                f"the encoding matrix exceeds the limit of {MAX_PARAMETERS:,} values; "
                "raise --grid or lower --latent-dim"
            )

    def check_layout(self) -> None:
        if self.layout.cell_count > 1 or self.config.native or self.layout.global_dim:
            raise GonError(
                f"the {self.name} decoder is incompatible with {format_option('grid')}, "
                "--native and --global-dim"
            )

    @torch.no_grad()
    def check_output(self) -> None:
        shape = self(next(self.parameters()).new_zeros(1, self.layout.dim)).shape
        if shape[1:] != self.config.shape:
            raise GonError(
                f"the {self.name} decoder returns {tuple(shape)} for one latent, "
                f"but must return {(1, *self.config.shape)}"
            )

    def forward(self, latents: Tensor) -> Tensor:
        """(N, K) to (N, C, *size)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(latents)")

    @classmethod
    def defaults(cls, problem: Problem) -> Settings:
        """This decoder's settings under the quick and tuned presets. Options override them.

        `problem` has the data's `shape`, the `device`, and any `latent_dim` that the user chose.
        The result holds frozen dataclasses to `replace` fields of: `model`, `recipe` and
        `schedule`.

        Example:
            >>> settings = gon.Decoder.named("conv").defaults(gon.decoders.Problem((1, 28, 28)))
            >>> settings.model.width, settings.model.step_scale, settings.schedule.lr
            (64, 1.0, 0.003)
        """
        return choose_generic_settings(problem, cls.name)

    @classmethod
    def adapt_config(cls, config: ModelConfig, examples: Tensor) -> ModelConfig:
        """Adjust a new run's config to some normalized training examples."""
        return config

    def start(self, load_batches: LoadBatches, loss: Loss, is_mirrored: bool) -> None:
        """Initialize the weights from `load_batches(n)`, which yields up to n training targets."""

    def tune(self, compute_error: Callable[[], float] | None) -> None:
        """Adjust a trained decoder to lower its validation error. None undoes that."""

    def freeze(self) -> None:
        """Precompute what depends only on the weights, in a copy that will not train again."""

    def estimate_flops(self, recipe: Recipe) -> float:
        """Of one training step. It decides whether compiling is worthwhile."""
        return 0.0  # a double backward pass does not compile

    def at_size(self, latents: Tensor, size: Sequence[int]) -> Tensor:
        """The output at a resolution that is no lower than the decoder's own."""
        return resample(self(latents), size, cubic=True)

    def shared_origin(self, layout: Layout, dtype: torch.dtype | None = None) -> SharedOrigin:
        """Compute f(0) and J, by default one column at a time. Layers may compute in `dtype`."""
        columns = []
        for directions in torch.eye(layout.dim).to(next(self.parameters())).split(32):
            outputs, tangents = torch.autograd.functional.jvp(self, 0 * directions, directions)
            columns.append(tangents.flatten(1))
        jacobian = torch.cat(columns).T
        return SharedOrigin(outputs[:1], lambda cotangents: cotangents.flatten(1) @ jacobian)

    def get_frozen_origin(self, size: Sequence[int]) -> SharedOrigin:
        """`shared_origin` without gradients. At the model's own size, it is cached."""
        if (layout := self.layout.for_size(size)).parent:
            return self.shared_origin(layout)
        return get_cached(self, lambda: self.shared_origin(layout))

    def score(
        self,
        latents: Tensor,
        targets: Tensor,
        loss: Loss,
        weight: Tensor | None = None,
        points: Tensor | None = None,
        every: int = 1,
        backend: Backend | None = None,
    ) -> Tensor:
        """The summed loss of the output; see `GON.loss`. With a `backend`, it may be fused."""
        return self.sum_loss(self(latents), targets, loss, weight, points)

    def sum_loss(
        self,
        output: Tensor,
        targets: Tensor,
        loss: Loss,
        weight: Tensor | None,
        points: Tensor | None,
    ) -> Tensor:
        if points is not None:
            layout = self.layout.for_size(targets.shape[2:])
            output = layout.select_points(layout.to_cells(output), points)
            targets, weight = select_targets(layout, targets, weight, points)
        return loss.compute_total(output.to(targets.dtype), targets, weight)


class GridDecoder(Decoder):
    """A decoder whose latent may be a grid, and whose `shared_origin` is fast and differentiable.

    `forward` also takes (N, *grid, cell_dim), for a crop or a tile with any number of cells.
    """

    def check_output(self) -> None:
        """The shape is right by construction, and a whole signal may be slow to decode."""

    def check_layout(self) -> None:
        if self.layout.global_dim:
            raise GonError(f"{format_option('global_dim')} needs --decoder trunk, not {self.name}")


class CustomDecoder(Decoder, name="custom"):
    """Wraps a user's module from (N, latent_dim) to (N, C, *size) in [0, 1]."""

    unit_range = True

    def __init__(self, config: ModelConfig, module: nn.Module | None = None) -> None:
        super().__init__(config)
        if module is None:
            raise GonError(
                "this model's decoder is your own module, which files do not hold; "
                "pass it again, as decoder=, in Python"
            )
        if not (isinstance(module, nn.Module) and list(module.parameters())):
            raise GonError("decoder must be the name of a gon.Decoder, or a module with weights")
        self.module, self.loss = module, Loss.named(config.loss)(config)

    def forward(self, latents: Tensor) -> Tensor:
        return self.loss.invert_prediction(self.module(latents))


def select_targets(
    layout: Layout, targets: Tensor, weight: Tensor | None, points: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Targets and their weights at `points`, as (N * cells, P, C). Padding has zero weight."""
    if weight is None and layout.padded_size != layout.size:
        weight = torch.ones_like(targets)
    if weight is not None:
        weight = layout.select_points(layout.to_cells(weight), points)
    return layout.select_points(layout.to_cells(targets), points), weight
