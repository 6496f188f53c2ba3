"""Matched filters that find local defects in a residual."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.linalg import eigh, pinv

from gon.data.framing import limit_point_count
from gon.utils.coordinates import resample

BOX_WIDTHS, GAUSSIAN_WIDTHS = (3, 5), (1, 2, 4, 8)  # of the kernels, in points
MAX_STORED_POINTS = 2**14  # per statistic; those of a larger signal are downsampled
# Fractions of the mean that are added, so that faint noise where nothing varies is no defect.
NOISE_FLOOR, CHANNEL_FLOOR, SPECTRUM_FLOOR, DEVIATION_FLOOR = 0.05, 0.003, 0.01, 0.03
EPSILON = 1e-5  # in the decoder's units, where the data's deviation is 0.3


class MatchedFilterBank(nn.Module):
    """Box and Gaussian filters, each scaled by its response to normal residuals."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        channels, *self.size = shape
        self.widths = [width for width in GAUSSIAN_WIDTHS if 12 * width <= max(12, *self.size)]
        self.count = len(BOX_WIDTHS) + len(self.widths)
        self.fft_size = [4 * math.ceil(length / 4 + self.widths[-1] / 2) for length in self.size]
        self.rfft_size = [*self.fft_size[:-1], self.fft_size[-1] // 2 + 1]
        spectrum_size = limit_point_count(MAX_STORED_POINTS, self.rfft_size)
        map_size = limit_point_count(MAX_STORED_POINTS, self.size)
        self.noise_scales = nn.Buffer(torch.ones(2))  # at either end of the data's range
        self.channel_whitening = nn.Buffer(torch.ones(channels, channels))
        self.spectrum = nn.Buffer(torch.ones(channels, *spectrum_size))  # the residual's power
        self.deviations = nn.Buffer(torch.ones(self.count, channels, *map_size))  # of responses

    def forward(self, residuals: Tensor, levels: Tensor) -> Iterator[Tensor]:
        """Yield an (N, 1, *size) map per kernel. `levels` is each point's brightness in [0, 1]."""
        responses = self._filter(self._transform(self._equalize(residuals, levels)))
        for response, deviation in zip(responses, resample(self.deviations, self.size)):
            power = (response / deviation).square_().mean(1, keepdim=True)
            yield _divide_by_mean(power.sqrt_(), 0.25)  # discounts a uniformly rough input

    def fit(self, residuals: Tensor, levels: Tensor) -> None:
        ends = torch.stack([1 - levels[1].flatten(), levels[1].flatten()])
        noise = compute_differences(residuals).abs()  # misplaced edges would dominate the residual
        scales = pinv(ends @ ends.T) @ (ends @ noise.flatten())
        self.noise_scales.copy_(scales.clamp_min(NOISE_FLOOR * scales.max() + EPSILON))
        # Every example gets the same weight, so that a defect in the training data matters little.
        residuals = _divide_by_mean(self._equalize(residuals, levels))
        values = residuals.transpose(0, 1).flatten(1)
        variances, axes = eigh(values @ values.T / values.shape[1])
        self.channel_whitening.copy_((axes * _add_floor(variances, CHANNEL_FLOOR).rsqrt()).T)
        spectra = self._transform(residuals)
        power = _add_floor(torch.view_as_real(spectra).square().mean(0).sum(-1), SPECTRUM_FLOOR)
        self.spectrum.copy_(resample(power[None], self.spectrum.shape[1:])[0])
        for response, deviation in zip(self._filter(spectra), self.deviations):
            variance = _add_floor(_divide_by_mean(response).square().mean(0, True), DEVIATION_FLOOR)
            deviation.copy_(resample(variance, deviation.shape[1:])[0].sqrt())

    def _equalize(self, residuals: Tensor, levels: Tensor) -> Tensor:
        """Divide by the noise scale at the input's and the reconstruction's `levels`."""
        input_scale, output_scale = torch.lerp(self.noise_scales[0], self.noise_scales[1], levels)
        return residuals * (input_scale * output_scale).rsqrt()

    def _transform(self, signals: Tensor) -> Tensor:
        signals = torch.einsum("ij,nj...->ni...", self.channel_whitening, signals)
        # Padding with a ramp between opposite edges keeps their difference out of the spectrum.
        for axis, (length, fft_length) in enumerate(zip(self.size, self.fft_size), start=2):
            signals = signals.transpose(axis, -1)
            weights = torch.linspace(0, 1, fft_length - length).to(signals)
            ramp = signals[..., -1:].lerp(signals[..., :1], weights)
            signals = torch.cat([signals, ramp], -1).transpose(axis, -1)
        return torch.fft.rfftn(signals, self.fft_size)

    def _filter(self, spectra: Tensor) -> Iterator[Tensor]:
        """Whiten `spectra`, which suppresses the usual texture, and apply each kernel."""
        axes = [torch.fft.fftfreq(length).to(self.spectrum) for length in self.fft_size]
        frequencies = torch.stack(torch.meshgrid(axes, indexing="ij"))[..., : self.rfft_size[-1]]
        whitening = resample(self.spectrum[None], self.rfft_size).rsqrt()
        gaussian = -2 * (math.pi * frequencies).square().sum(0)
        # Sharp edges stand out at high frequencies, so the boxes whiten more strongly.
        gains = [(width * frequencies).sinc().prod(0) * whitening**1.5 for width in BOX_WIDTHS]
        for gain in gains + [(width**2 * gaussian).exp() * whitening for width in self.widths]:
            yield torch.fft.irfftn(spectra * gain, self.fft_size)[..., *map(slice, self.size)]


def compute_differences(signals: Tensor) -> Tensor:
    """The finite difference along each spatial axis in turn, in the shape of `signals`."""
    for axis in (axis for axis in range(2, signals.ndim) if signals.shape[axis] > 1):
        signals = signals.diff(dim=axis, append=signals.narrow(axis, -1, 1))
    return signals


def _divide_by_mean(signals: Tensor, exponent: float = 1) -> Tensor:
    return signals / (signals.abs().mean([*range(1, signals.ndim)], True) + 1e-12) ** exponent


def _add_floor(variances: Tensor, fraction: float) -> Tensor:
    return variances + fraction * variances.mean() + 1e-4  # or zero residuals would cause overflow
