"""`gon.GON`: the method (gon/model.py), with calls that take any input, and its file."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gon import interpolation
from gon.applications import codec, inpainting
from gon.applications.anomalies.calibration import fit_detector
from gon.applications.anomalies.detector import AnomalyResult, Detector, DetectorSizes
from gon.applications.fitting import SignalSiren
from gon.config import (
    ModelConfig,
    Reading,
    collect_options,
    deserialize,
    document_options,
    serialize,
)
from gon.data import SignalDataset
from gon.data.arrays import restore_layout
from gon.data.dataset import concatenate_batches
from gon.data.scaling import MIN_RELATIVE_PEAK
from gon.model import BaseGON
from gon.priors import Prior
from gon.storage import models, runs
from gon.storage.migrations import Plain, compute_digest
from gon.training.prior import fit_prior_to_dataset
from gon.utils.devices import resolve_device
from gon.utils.errors import GonError, check_output
from gon.utils.files import (
    FORMAT,
    MODEL_FILE,
    RESUME_FILE,
    check_format,
    open_atomic,
    translate_read_errors,
)
from gon.utils.messages import log_message

SOURCES_FILE = "sources.json"


class GON(BaseGON):
    """A Gradient Origin Network: a decoder f whose own gradient is its encoder.

        z = -step_scale * grad_z L(f(z), x)   at z = 0,   and x is reconstructed as f(z)

    `gon.train` and `gon.load` return one. Build one yourself to train it in your own loop.
    Signals are (N, C, *size), in the data's own units; uint8 means [0, 1], and NaN a gap.
    Methods that read an input take the options of `gon.config.Reading` as keywords.

    Example:
        >>> model = gon.GON(shape=(1, 28, 28), latent_dim=16, width=32)
        >>> model.loss(images).backward()
        >>> model.encode(images).shape
        torch.Size([8, 16])
    """

    @document_options(collect_options(ModelConfig))
    def __init__(
        self,
        shape: Sequence[int],
        latent_dim: int = 32,
        width: int = 256,
        depth: int = 4,
        *,
        decoder: str | nn.Module = "siren",
        variational: bool = False,
        **settings: Any,
    ) -> None:
        """Build an untrained model with no preset. Any field of `model.config` is a keyword.

        Args:
            shape: Channels, then one to three axes.
            decoder: A decoder's name, or your own module from (N, K) to (N, *shape) in [0, 1].
            variational: Short for bottleneck="variational".
        """
        name, module = (decoder, None) if isinstance(decoder, str) else ("custom", decoder)
        settings |= {"bottleneck": "variational"} if variational else {}
        config = ModelConfig(tuple(shape), latent_dim, width, depth, name, **settings)
        super().__init__(config, module)
        self.detector: Detector | None = None
        self.sources: dict[str, runs.Source] = {}  # of a "prior" or "detector" that the user fitted
        self.run_directory: Path | None = None  # if it was loaded from one
        self._file_time = 0
        self.register_state_dict_post_hook(_store_header)
        self.register_load_state_dict_pre_hook(_restore_header)

    @classmethod
    def from_config(cls, config: ModelConfig, decoder: nn.Module | None = None) -> "GON":
        settings: Plain = vars(config) | {"decoder": config.decoder if decoder is None else decoder}
        return cls(**settings)

    def encode(self, images: Any, mask: Any = None, refine: int = 0, **reading: Any) -> Any:
        """The (N, K) latents. Each depends only on its input and the weights.

        A native model's K depends on the input's size, so several sizes give a list.

        Args:
            images: Anything that `gon.train` takes, one path, or PIL images, of any size.
            mask: True where a value was observed: one for all inputs, or one each.
            refine: L-BFGS steps on each latent, which lower its error.

        Example:
            >>> model.encode(images).shape, model.encode("mnist-sample:test").shape
            (torch.Size([8, 32]), torch.Size([1000, 32]))
        """
        if mask is None and not reading and self._is_pixel_batch(images):
            return self.encode_batch(images, refine)
        signals = self.read(images, Reading(**reading), mask)
        if self.config.native and len(signals.sizes) > 1:
            batches = signals.iter_batches("Encoding")
            return [latent for batch in batches for latent in self.encode_batch(batch, refine)]
        return self.encode_dataset(signals, refine)

    def reconstruct(
        self, images: Any, size: Sequence[int] | None = None, refine: int = 0, **reading: Any
    ) -> Any:
        """`render(encode(images, refine=refine), size)`, by default in the input's size and layout.

        Image files give (N, C, H, W) or, if their sizes differ, a list of (C, H, W).

        Example:
            >>> bool((model.reconstruct(images) - images).square().mean() < 0.02)
            True
        """
        signals = self.read(images, Reading(**reading))
        return self._collect(signals, self.iter_reconstructions(signals, size, refine), size)

    def interpolate(self, start: Tensor, end: Tensor, steps: int = 16) -> Tensor:
        """A morph: (steps, K) latents from the (K,) `start` to `end`, through likely latents.

        The steps look equally large, and the result is deterministic.

        Example:
            >>> z = model.encode(images)
            >>> model.render(model.interpolate(z[0], z[1], steps=16)).shape
            torch.Size([16, 1, 28, 28])
        """
        with self.disable_grad():
            return interpolation.morph(self, torch.as_tensor(start), torch.as_tensor(end), steps)

    def inpaint(self, images: Any, mask: Any = None, refine: int = 10, **reading: Any) -> Any:
        """Fill gaps, and return the inputs as `reconstruct` does. Observed values are unchanged.

        Args:
            images: Anything that `encode` takes.
            mask: True where a value was observed: one for all inputs, or one each; or a file or a
                directory of them. NaN is a gap too.
            refine: L-BFGS steps on each latent, which lower the error on the observed values.

        Example:
            >>> top_half = (torch.arange(28) < 14)[:, None]
            >>> model.inpaint(images[:1], top_half).shape
            torch.Size([1, 1, 28, 28])
        """
        signals = self.read(images, replace(Reading(**reading), gaps=True), mask, stretch=True)
        return self._collect(signals, inpainting.iter_filled(self, signals, refine))

    def fill_gaps(self, targets: Tensor, observed: Tensor) -> Tensor:
        if self.layout.cell_count > 1:  # a cell needs only its surroundings
            return super().fill_gaps(targets, observed)
        return targets.where(observed, inpainting.predict_from_prior(self, targets, observed))

    def anomalies(self, images: Any, false_alarms: float = 0.05, **reading: Any) -> AnomalyResult:
        """Which inputs are unlike the training data, how much, and where.

        Args:
            images: Anything that `encode` takes.
            false_alarms: The fraction of normal inputs that may be called unusual.

        Returns:
            `scores` (N,), where normal inputs get about 0 to 1; `unusual` (N,); `maps`
            (N, 1, *size), or a list if sizes differ; and `reasons`, `names` and the `threshold`.

        Example:
            >>> result = model.anomalies(torch.cat([images[:1], torch.zeros(1, 1, 28, 28)]))
            >>> result.unusual.tolist(), result.maps.shape
            ([False, True], torch.Size([2, 1, 28, 28]))
        """
        signals = self.read(images, Reading(**reading), allow_outliers=True)
        check_output(len(signals), max(signals.sizes, key=math.prod))
        return self.get_detector().detect(self, signals, false_alarms, keep_maps=True)

    def compress(self, images: Any, **reading: Any) -> list[bytes]:
        """Compress each input, which has no gaps, to a file's bytes. The model must be a codec.

        Example:
            >>> codec = gon.train(quality=3, steps=20)
            >>> blobs = codec.compress(images)
            >>> len(blobs[0]) < 28 * 28, codec.decompress(blobs)[0].shape
            (True, torch.Size([1, 28, 28]))
        """
        blobs = codec.compress_signals(self, images, Reading(**reading))
        self.archive_if_replaceable()
        return blobs

    def decompress(self, blobs: bytes | Iterable[bytes]) -> list[Tensor]:
        """The (C, *size) signals of what this model's `compress`, or `gon compress`, wrote.

        Args:
            blobs: One file's bytes, or several.
        """
        return codec.decompress_signals(self, blobs)

    def get_prior(self) -> Prior:
        """An unfinished run's model has none, so fit one to the run's data."""
        if self.prior is None and self.config.quality:
            raise GonError("a codec cannot generate samples; train a model without --quality")
        if self.prior is None and self.run_directory:
            log_message(f"Fitting a prior to the data of the unfinished run {self.run_directory}")
            kind = self.bottleneck.prior or "mixture"
            fit_prior_to_dataset(self, self.read(self._load_splits()[0]), kind, {})
        return super().get_prior()

    def get_detector(self) -> Detector:
        """A model of format 1 or of an unfinished run has none, so fit one to the run's data."""
        if self.detector is None:
            if self.run_directory is None:
                raise GonError(
                    "this model is not calibrated; give it normal examples that it never trained "
                    "on, with gon.calibrate(model, examples) or --normal"
                )
            log_message(f"Calibrating from {self.run_directory}")
            training, validation = self._load_splits()
            self.detector = fit_detector(
                self, training, None if validation is training else validation
            )
        return self.detector

    def _load_splits(self) -> tuple[SignalDataset, SignalDataset]:
        """The run's training and validation sets or, if they are gone, its held-out set twice."""
        assert self.run_directory
        try:
            training, validation = runs.load_splits(self.run_directory)
        except GonError:
            training = validation = self.read(runs.HeldOut.load(self.run_directory).signals)
        if training.channels > self.config.shape[0]:  # grayscale images that were saved as RGB
            return training.to_grayscale(), validation.to_grayscale()
        return training, validation

    def archive(self, directory: Path) -> None:
        """Keep a copy that training never replaces, since only it can decode its files."""
        path = directory / f"model-{compute_digest(self.decoder, self).hex()[:8]}.safetensors"
        if not path.exists():
            save(self, path)

    def archive_if_replaceable(self) -> None:
        """Archive a model whose run is unfinished, or has trained since it was loaded."""
        if (directory := self.run_directory) and (directory / RESUME_FILE).exists():
            is_replaced = (directory / MODEL_FILE).stat().st_mtime_ns != self._file_time
            if is_replaced or not runs.Checkpoint.load(directory).finished:
                self.archive(directory)

    def get_header(self) -> Plain:
        """What `build_parts` needs to recreate the prior and the detector."""
        header: Plain = {"detector": self.detector and self.detector.sizes}
        if (prior := self.prior) is not None:
            header["prior"] = {"kind": prior.name, "sizes": prior.sizes}
            header["prior"] |= {"labels": prior.label_names, "steps": prior.steps}
        return serialize(header)

    def build_parts(self, header: Plain) -> None:
        if stored := header.get("prior"):
            prior_class = Prior.named(stored["kind"])
            config = replace(self.config, labels=stored["labels"])
            prior = prior_class(config, deserialize(stored["sizes"], prior_class.Sizes))
            prior.data_labels = prior.outline().data_labels = self.config.labels
            prior.steps = int(stored["steps"])
            self.prior = prior.requires_grad_(False)
        if stored := header.get("detector"):
            self.detector = Detector(self, deserialize(stored, DetectorSizes))

    def _is_pixel_batch(self, images: Any) -> bool:
        """Whether `read`, which takes longer than encoding a few images, would be a no-op."""
        config = self.config
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.numel()):
            return False
        if images.shape[1:] != config.shape or config.conventions.missing is not None:
            return False
        low, high = map(float, images.detach().aminmax())
        return low >= 0 and MIN_RELATIVE_PEAK <= high <= 1 and (config.low, config.high) == (0, 1)

    def _collect(self, signals: SignalDataset, batches: Iterator[Tensor], size: Any = None) -> Any:
        """Concatenate the results for `signals`, in the layout of their input."""
        sizes = {self.get_output_size(len(signals), s) for s in signals.get_output_sizes(size)}
        if len(sizes) > 1:
            return [signal for batch in batches for signal in batch]
        empty = self.new_zeros(0, self.config.shape[0], *sizes.pop())
        results = concatenate_batches(batches, len(signals)) if len(signals) else empty
        return restore_layout(results, signals.source_format.layout)


def _store_header(model: GON, state: Any, prefix: str, metadata: Plain) -> None:
    """With `_restore_header`, lets a new model load a state dict that has a prior or a detector."""
    metadata["gon"] = model.get_header()


def _restore_header(model: GON, state: Any, prefix: str, metadata: Plain, *_: Any) -> None:
    if "gon" in metadata:
        model.build_parts(metadata["gon"])
        for part in filter(None, (model.prior, model.detector)):
            part.to(model.new_zeros(0))


def save(model: GON | SignalSiren, path: str | Path) -> None:
    """Write a GON, with its prior and its calibration, or what `gon.fit` returned, atomically.

    `path` is a .safetensors file, or a directory to hold `model.safetensors`.

    Example:
        >>> gon.save(model, "digits.safetensors")
    """
    path, header = models.get_model_path(path), {"kind": "siren", "config": serialize(model.config)}
    if isinstance(model, GON):
        header |= {"kind": "gon", **model.get_header()}
        # Paths stay out of the model file, which is shared.
        sources_path, is_run = path.with_name(SOURCES_FILE), path.with_name(RESUME_FILE).exists()
        if path.name == MODEL_FILE and is_run and (model.sources or sources_path.exists()):
            text = json.dumps({"format": FORMAT, "sources": serialize(model.sources)})
            with open_atomic(sources_path) as file:
                file.write(text.encode())
    models.write_model(path, header, model.state_dict())


def load(
    path: str | Path, device: str | torch.device = "cpu", decoder: nn.Module | None = None
) -> GON:
    """Open a run directory or a model file of any release. Loading runs no code from it.

    If you trained with your own module, pass a new instance of it as `decoder`.

    Example:
        >>> gon.load("runs/digits").config.latent_dim
        32
    """
    device, path = resolve_device(device), models.get_model_path(path)
    with translate_read_errors(path, "a gon model file"):
        file_time, (header, tensors) = path.stat().st_mtime_ns, models.read_model(path, "gon")
        config = deserialize(header["config"], ModelConfig)
        if config.decoder != "custom" and decoder is not None:
            raise GonError("pass decoder= only for a model that was trained with your own module")
        with models.build_without_weights():
            model = GON.from_config(config, decoder)
            model.build_parts(header)
        models.assign_weights(model, tensors)
    if path.name == MODEL_FILE and runs.HeldOut.get_path(path).exists():
        model.run_directory, model._file_time = path.parent.absolute(), file_time
        if (sources_path := path.with_name(SOURCES_FILE)).exists():
            with translate_read_errors(sources_path, "a run's data sources"):
                stored = json.loads(sources_path.read_bytes())
                check_format(stored["format"])
                model.sources = deserialize(stored["sources"], dict[str, runs.Source])
    return model.to(device)
