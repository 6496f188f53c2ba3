"""The method: the training loss, encoding, decoding and sampling.

`gon.GON` (gon/api/model.py) extends this class with calls that take any input.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gon.config import ModelConfig, Origin, Reading
from gon.data import Frame, SignalDataset, read, resolve_size
from gon.data.arrays import to_channels_first
from gon.data.dataset import BATCH_VALUES, to_float
from gon.data.framing import undo_framing
from gon.data.gaps import fill_smoothly
from gon.data.masks import apply_mask
from gon.data.scaling import Scaling, check_units
from gon.decoders import build_decoder
from gon.latents import Bottleneck, Layout
from gon.loss import Loss
from gon.optimization.backend import Backend
from gon.origin import OriginEncoder, refine_latents
from gon.priors import Prior
from gon.resolution import FixedResolution, NativeResolution, Size
from gon.utils.coordinates import resample, resample_consistently
from gon.utils.errors import GonError, check_count, check_output, check_size

GPU_BACKWARD_VALUES = 2**19  # encoded at a time, if that takes a backward pass


class BaseGON(nn.Module):
    """A decoder, the gradient step that encodes with it, and a prior over its latents."""

    missing_mask: Tensor | None  # where no training example had a value, such as land in a sea

    def __init__(self, config: ModelConfig, decoder: nn.Module | None = None) -> None:
        super().__init__()
        self.config = config
        self.decoder = build_decoder(config, decoder)
        self.layout = self.decoder.layout
        self.resolution = (NativeResolution if config.native else FixedResolution)(self.decoder)
        self.criterion = Loss.named(config.loss)(config)
        self.encoder = OriginEncoder(config, self.criterion)
        self.bottleneck = Bottleneck.named(config.bottleneck)(config)
        self.scaling = Scaling(config)
        self.prior: Prior | None = None
        mask = torch.zeros(config.shape, dtype=torch.bool) if config.conventions.gaps else None
        self.register_buffer("missing_mask", mask)

    def loss(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        shown: Tensor | None = None,
        noise: Tensor | None = None,
        points: Tensor | None = None,
        *,
        every: int = 1,
        origin: Origin = "shared",
        backend: Backend | None = None,
        is_crop: bool = False,
    ) -> Tensor:
        """The scalar that `gon.train` minimizes: the mean of L(f(z), x), differentiable through z.

        A latent of two levels adds the loss of its global level alone, a variational model its
        KL divergence, and a codec its rate.

        Args:
            images: (N, C, *size).
            mask: True where a value of `images` was observed. Only those are scored.
            shown: True where the encoder may read a value. Default: wherever it was observed.
            noise: (N, K) standard normal noise for a variational latent. Default: new noise.
            points: (N, P) indices within a cell, to score only those points.
            every: Only one example in `every` takes the later inner steps, or scores its grid.
            origin: "autograd" takes the reference gradient, with `create_graph=True`.
            backend: Enables the trainer's fast path, which gives first derivatives only.
            is_crop: The images are crops of whole cells, and are not resized.

        Example:
            >>> optimizer = torch.optim.Adam(model.parameters(), 1e-5)
            >>> model.loss(images).backward()
            >>> optimizer.step()
        """
        if is_crop:
            targets = self.standardise(images)
        else:
            targets = resample(self.standardise(self._to_batch(images)), self.config.size)
        inputs, weight = targets, None
        if mask is not None:
            targets, weight = targets.where(mask, 0.0), mask.to(targets.dtype)
            shown = mask if shown is None else mask & shown
        if shown is not None:
            inputs = fill_smoothly(targets, shown)

        decoder, bottleneck = self.decoder, self.bottleneck
        layout, eager = self.layout.for_size(targets.shape[2:]), Backend()
        fast = backend if origin == "shared" else None
        with (backend if backend and decoder.supports_autocast else eager).autocast(self.device):
            step = self.encoder(decoder, inputs, origin, fast or eager, every)
            run = (fast if fast and bottleneck.supports_compile else eager).run
            latents, nats = run(type(bottleneck).draw, bottleneck, step, noise, layout)
            run = (fast if fast and decoder.supports_compile else eager).run
            arguments = layout.unflatten(latents), targets, self.criterion, weight, points, every
            total = run(type(decoder).score, decoder, *arguments, fast)
        scored_fraction = 1 if points is None else points.shape[1] / math.prod(layout.cell_size)
        return (total / scored_fraction + self.criterion.likelihood()[0] * nats) / targets.numel()

    def forward(self, images: Tensor) -> Tensor:
        """Unclamped reconstructions, differentiable through the latent."""

        def encode_tile(tile: Tensor, layout: Layout) -> Tensor:
            targets = resample(self.standardise(tile), layout.size)
            return self.bottleneck(self.encoder(self.decoder, targets))

        images = self._to_batch(images)
        size = self.resolution.get_decode_size(tuple(images.shape[2:]), self.config.size)
        with self._disable_autocast():
            return self.decode(self.resolution.encode(encode_tile, images, False), size)

    # Encoding

    def encode_batch(self, batch: Tensor, refine: int = 0) -> Tensor:
        """Encode (N, C, *size), with NaN for a gap, as `resize_for_encoder` returns it."""
        check_count("refine", refine, minimum=0)
        has_backward, max_values = refine > 0 or self.config.inner_steps > 1, BATCH_VALUES
        if has_backward:
            is_cuda = self.device.type == "cuda"
            max_values = GPU_BACKWARD_VALUES if is_cuda else self.decoder.backward_chunk_values

        def encode_tile(tile: Tensor, layout: Layout) -> Tensor:
            row_count = max(1, max_values // self.config.shape[0] // math.prod(layout.size))
            chunks = tile.split(row_count) if len(tile) > row_count else [tile]
            return torch.cat([self._encode_chunk(chunk, layout, refine) for chunk in chunks])

        with self.disable_grad():
            return self.resolution.encode(encode_tile, batch, has_backward)

    def _encode_chunk(self, batch: Tensor, layout: Layout, refine: int) -> Tensor:
        inputs = targets = self.standardise(batch)
        observed = None
        if math.isnan(targets.sum()):
            targets, observed = targets.nan_to_num(), ~targets.isnan()
            inputs = self.fill_gaps(targets, observed)
        if inputs.shape[2:] != layout.size:
            inputs = self.criterion.clamp(resample_consistently(inputs, layout.size))
        latents = self.bottleneck(self.encoder(self.decoder, inputs))

        def compute_errors(latents: Tensor) -> Tensor:
            output = self.decoder(layout.unflatten(latents))
            # A straight-through clamp: the error is the clamped output's.
            output = output + (self.criterion.clamp(output) - output).detach()
            losses = self.criterion.pointwise(resample(output, targets.shape[2:]), targets)
            return (losses if observed is None else losses * observed).flatten(1).sum(1)

        return refine_latents(compute_errors, latents, refine) if refine else latents

    def fill_gaps(self, targets: Tensor, observed: Tensor) -> Tensor:
        """Estimate the unobserved values, about which a masked gradient would say nothing."""
        return fill_smoothly(targets, observed)

    def encode_dataset(self, signals: SignalDataset, refine: int = 0) -> Tensor:
        batches = self.resolution.resize_for_encoder(signals).iter_batches("Encoding")
        latents = [self.encode_batch(batch, refine) for batch in batches]
        return torch.cat(latents) if latents else self.new_zeros(0, self.layout.dim)

    @torch.no_grad()
    def complete_latents(self, latents: Tensor) -> Tensor:
        """Replace each all-zero grid of two levels with that of `encode(render(latents))`."""
        start = self.layout.leading_dim
        if start < self.layout.dim and len(rows := (~latents[:, start:].any(1)).nonzero()[:, 0]):
            latents = latents.clone()
            latents[rows, start:] = self.encode_batch(self.render(latents[rows]))[:, start:]
        return latents

    # Decoding

    def decode(self, latents: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """The signals f(z) of (N, K) latents, as (N, C, *size): differentiable, and not clamped.

        `size` is another resolution: one number per axis, or one for the longest. For a native
        model, it is the size of the signals that were encoded.

        Example:
            >>> model.decode(model.encode(images), size=(112, 112)).shape
            torch.Size([8, 1, 112, 112])
        """
        return self._decode(latents, size, clamp=False)

    @torch.no_grad()
    def render(self, latents: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """`decode` for display: without gradients, and clamped if the data is pixels.

        Points that no training example had, such as land in sea temperatures, are NaN.

        Example:
            >>> float(model.render(model.encode(images)).max())
            1.0
        """
        signals = self.scaling.clamp_(self._decode(latents, size, clamp=True))
        if self.missing_mask is not None and self.missing_mask.any():
            is_missing = resample(self.missing_mask[None].to(signals), signals.shape[2:]) > 0.5
            signals.masked_fill_(is_missing, math.nan)
        return signals

    def render_resized(self, latents: Tensor, input_size: Size, size: Size) -> Tensor:
        """Render the latents of inputs of `input_size` at any `size`, for a native model too."""
        signals = self.render(latents, self.resolution.get_decode_size(input_size, size))
        if signals.shape[2:] == size:
            return signals
        return self.scaling.clamp_(resample(signals, size, cubic=True))

    def _decode(self, latents: Tensor, size: Sequence[int] | None, clamp: bool) -> Tensor:
        def decode_tile(latents: Tensor, size: Size) -> Tensor:
            signals = self.new_zeros(0).new_empty(len(latents), self.config.shape[0], *size)
            point_count = max(math.prod(size), math.prod(self.config.size))
            row_count = max(1, BATCH_VALUES // self.config.shape[0] // point_count)
            for start in range(0, len(latents), row_count):
                rows = slice(start, start + row_count)
                signals[rows] = self.predict(latents[rows].to(signals), size, clamp)
            return signals

        latents = torch.as_tensor(latents)
        size = self.get_output_size(len(latents) if latents.ndim else 0, size)
        with self._disable_autocast():
            return self.resolution.decode(decode_tile, latents, size)

    def predict(self, latents: Tensor, size: Size, clamp: bool = False) -> Tensor:
        """`decode`, without checks or chunks. With `clamp`, clamp pixels before downsampling."""
        finest_size = tuple(map(max, size, self.layout.for_latents(latents).size))
        output = self.decoder.at_size(latents, finest_size)
        if finest_size != size:
            output = resample(self.criterion.clamp(output) if clamp else output, size)
        return self.scaling.denormalize(self.criterion.prediction(output))

    def iter_reconstructions(
        self, signals: SignalDataset, size: Any = None, refine: int = 0
    ) -> Iterator[Tensor]:
        """Reconstruct each batch of `signals`, at `size` or at its own."""
        for batch in map(signals.subset, signals.iter_slices()):
            input_size = batch.shape[1:]
            render = partial(self.render_resized, self.encode_dataset(batch, refine), input_size)
            yield undo_framing(render, input_size, self.config.size, batch.framing, size)

    # Sampling

    def sample(
        self,
        count: int,
        seed: int | None = None,
        *,
        label: int | str | None = None,
        temperature: float = 1.0,
        size: Sequence[int] | None = None,
    ) -> Tensor:
        """New signals, as (count, C, *size): `render(z)` for z from the prior.

        Args:
            count: The number of samples.
            seed: A sample depends only on the seed and its index, on any device.
            label: Only this label, by its name or index.
            temperature: Below 1, samples are more typical and less varied.
            size: As for `decode`.

        Example:
            >>> model.sample(4, seed=0, label=7).shape
            torch.Size([4, 1, 28, 28])
        """
        self.get_output_size(count, size)
        latents = self.sample_latents(count, seed, label=label, temperature=temperature)
        samples = self.render(latents, size)
        if self.config.bounded:  # `render` has clamped them
            return samples
        is_non_negative = torch.as_tensor(self.scaling.low, device=samples.device) >= 0
        return samples.masked_fill_((samples < 0) & is_non_negative, 0)

    def sample_latents(
        self,
        count: int,
        seed: int | None = None,
        *,
        label: int | str | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """The (count, K) latents that `sample` renders."""
        check_count("count", count)
        check_output(count, [self.layout.dim])
        return self.get_prior().sample(count, seed, label, temperature)

    def get_prior(self) -> Prior:
        if self.prior is None:
            raise GonError("this model has no prior; fit one with `gon prior` or gon.fit_prior")
        return self.prior

    # Inputs, units and devices

    def read(
        self,
        data: Any,
        reading: Reading = Reading(),
        mask: Any = None,
        split: str = "test",
        *,
        allow_outliers: bool = False,
        stretch: bool = False,
    ) -> SignalDataset:
        """Read any input as the training data was read, and check its units.

        `stretch` keeps the whole frame, even for a model that crops or pads.
        """
        config, conventions = self.config, self.config.conventions
        conventions = replace(conventions, framing="stretch") if stretch else conventions
        frame = Frame(config.shape, None, conventions, config.native, mask is not None)
        signals = read(data, reading, frame, split)
        if mask is not None:
            signals = apply_mask(signals, mask).check(gaps=True)
        if signals.units_checked_for != config:
            check_units(signals, config, allow_outliers)
        return replace(signals, units_checked_for=config)

    def standardise(self, signals: Tensor) -> Tensor:
        """Normalize `signals` to the decoder's units, device and dtype."""
        weight = next(self.decoder.parameters())
        return self.scaling.normalize(to_float(signals.to(weight.device)).to(weight.dtype))

    def get_output_size(self, count: int, size: Sequence[int] | None) -> Size:
        """Resolve `size`, and check that `count` outputs of it are within the limits."""
        size = resolve_size(size, self.config.size)
        self.scaling.check_size(size)
        check_size(size)
        check_output(count, (self.config.shape[0], *size))
        return size

    def get_trained_modules(self) -> nn.Module:
        names = "decoder", "encoder", "bottleneck"
        return nn.ModuleDict({name: getattr(self, name) for name in names})

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    def new_zeros(self, *shape: int) -> Tensor:
        return next(self.decoder.parameters()).new_zeros(shape)

    @contextlib.contextmanager
    def disable_grad(self) -> Iterator[None]:
        """Like `no_grad`, but leaves inference mode, so that refinement can enable gradients."""
        with torch.inference_mode(False), torch.no_grad(), self._disable_autocast():
            yield

    def _disable_autocast(self) -> torch.autocast:
        """A caller's autocast would round the coordinates, and corrupt cached values."""
        return torch.autocast(self.device.type, enabled=False)

    def _to_batch(self, images: Tensor) -> Tensor:
        return to_channels_first(torch.as_tensor(images), "the tensor", None, self.config.shape)
