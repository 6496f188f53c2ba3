"""What TensorBoard shows of a run."""

import math
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image

from gon.config import Settings
from gon.data import SignalDataset
from gon.data.tables import escape_formula
from gon.evaluation.metrics import evaluate
from gon.interpolation import morph
from gon.model import BaseGON
from gon.optimization.trainer import Report
from gon.outputs import previews
from gon.utils.coordinates import resample
from gon.utils.errors import escape_control_characters

# TensorBoard's own switch to run without TensorFlow, which would otherwise load if it is
# installed, and crash Triton.
if "tensorflow" not in sys.modules:
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("tensorboard.compat.notf"))

MAX_IMAGES, MAX_IMAGE_VALUES, MAX_PLOTS = 16, 2**18, 3
MAX_EMBEDDING_VALUES = 2**19
THUMBNAIL_SIZE = (32, 32)


class ScalarLogger:
    """Scalars for any training job."""

    def __init__(self, directory: Path, step: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow, and only training needs it

        # Events past the checkpoint belong to a process that died, and are about to be redone.
        purge_step = step + 1 if step else None
        self.writer = SummaryWriter(str(directory), purge_step=purge_step, flush_secs=10)

    def log_report(
        self, report: Report, batch_size: int | None = None, unit: str = "images"
    ) -> None:
        scalars = {
            "train/loss": report.loss,
            "train/learning_rate": report.rate,
            "train/gradient_norm": report.gradient_norm,
            f"train/{unit}_per_second": report.steps_a_second * (batch_size or 1),
        }
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, report.step)

    def log_image(self, name: str, image: Image.Image, step: int) -> None:
        self.writer.add_image(name, np.atleast_3d(np.array(image)), step, dataformats="HWC")

    def close(self) -> None:
        self.writer.close()


class GonLogger(ScalarLogger):
    def log_validation(self, model: BaseGON, signals: SignalDataset, step: int) -> None:
        scores, config = evaluate(model, signals, ssim=False), model.config
        for name in {"sse", "mse", "psnr", "elbo", "bpp"} & scores.keys():
            self.writer.add_scalar(f"validation/{name.replace('mse', 'loss')}", scores[name], step)
        latents = model.encode_dataset(signals)
        self.writer.add_scalar("validation/latent_norm", latents.norm(dim=1).mean(), step)
        self.writer.add_histogram("latents", latents, step, bins="sqrt", max_bins=64)

        count = max(2, min(MAX_IMAGES, MAX_IMAGE_VALUES // math.prod(config.shape)))
        count = MAX_PLOTS if len(config.size) == 1 else count
        versions = signals.take(slice(count)), model.render(latents[:count])
        self.log_image("reconstructions", previews.make_comparison_grid(versions, config), step)
        if model.prior is not None:
            columns = 8 if len(config.size) == 2 else 3  # plots and rows of slices are wide
            path = model.render(morph(model, latents[0], latents[-1], max(3, count // 2)))
            self.log_image("interpolations", previews.make_image_grid(path, config, columns), step)
            self.log_image(
                "samples", previews.make_image_grid(model.sample(count, 0), config, columns), step
            )

    def log_embedding(self, model: BaseGON, signals: SignalDataset, step: int) -> None:
        signals = signals.subsample(max(2, MAX_EMBEDDING_VALUES // model.config.latent_dim))
        thumbnails = None
        if len(model.config.size) > 1:
            tiles = (
                previews.to_tiles(batch, model.config) / 255 for batch in signals.iter_batches()
            )
            thumbnails = torch.cat([resample(tile, THUMBNAIL_SIZE) for tile in tiles]).clamp(0, 1)
        labels = signals.labels
        names = signals.names if labels is None else [signals.label_names[i] for i in labels]
        # One line each, in a tab-separated file that a spreadsheet may open.
        names = [escape_formula(escape_control_characters(name).strip() or "?") for name in names]
        latents = model.encode_dataset(signals).cpu()
        self.writer.add_embedding(latents, names, thumbnails, step, "latents")

    def log_settings(self, settings: Settings) -> None:
        """Hyperparameters, tied to this run's own curves. `add_hparams` would start another run."""
        from torch.utils.tensorboard.summary import hparams

        plain = {
            name: value if isinstance(value, int | float | str) else str(value)[:80]
            for section in vars(settings).values()
            for name, value in vars(section).items()
            if value is not None and name not in ("labels", "conventions")
        }
        for summary in hparams(plain, {"validation/loss": 0, "validation/psnr": 0}):
            self.writer._get_file_writer().add_summary(summary)
