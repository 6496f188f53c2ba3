"""Feature spaces in which to compare samples with real data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from gon.config import ModelConfig, Schedule
from gon.data import SignalDataset
from gon.data.scaling import Scaling
from gon.optimization.backend import Backend
from gon.optimization.step import Task
from gon.optimization.trainer import Trainer
from gon.utils.devices import fork_seeded_rng
from gon.utils.errors import GonError, require_extra

DINO, DINO_LENGTH = "facebook/dinov2-small", 112
IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSIFIER_SCHEDULE = Schedule(lr=3e-3, steps=1500)


class Features(NamedTuple):
    name: str
    extract: Callable[[Tensor], Tensor]
    """From a batch in the data's units."""
    classify: Callable[[Tensor], Tensor] | None = None
    """From features to each label's probability."""


def choose_features(training: SignalDataset, config: ModelConfig, device: torch.device) -> Features:
    """DINOv2 for color images and unlabeled grayscale ones; otherwise a classifier of the data."""
    is_image = len(config.size) == 2 and config.shape[0] in (1, 3)
    if is_image and (config.shape[0] == 3 or training.labels is None):
        return load_dino(config, device)
    if training.labels is None:
        raise GonError("sample scores need images, or labels to train a classifier on")
    return train_classifier(training, config, device)


def load_dino(config: ModelConfig, device: torch.device) -> Features:
    with require_extra("dino"):
        from transformers import Dinov2Model

    network = Dinov2Model.from_pretrained(DINO, use_safetensors=True)
    nn.Module.to(network, device, torch.float32)  # so that scores do not depend on the hardware
    mean, deviation = torch.tensor(IMAGENET_MEAN_STD, device=device)[..., None, None]

    def extract(batch: Tensor) -> Tensor:
        unit = _to_unit_range(batch.to(device), config)
        unit = interpolate(unit, (DINO_LENGTH, DINO_LENGTH), mode="bicubic", antialias=True)
        return network((unit.float().clamp(0, 1) - mean) / deviation).pooler_output

    return Features(f"dinov2-small at {DINO_LENGTH} px", extract)


def train_classifier(
    training: SignalDataset, config: ModelConfig, device: torch.device, smoothing: float = 0.02
) -> Features:
    """The last hidden layer of a small convolutional network, trained here from a fixed seed."""
    axes = len(config.size)
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    pool = (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)[axes - 1]
    with fork_seeded_rng(0):
        body = nn.Sequential()
        for in_channels, out_channels in (config.shape[0], 32), (32, 64), (64, 64):
            kernel_size = 5 if in_channels < 32 else 3
            body.append(convolution(in_channels, out_channels, kernel_size, 2, kernel_size // 2))
            body.append(nn.ReLU())
        body.extend([pool(4), nn.Flatten(), nn.Linear(64 * 4**axes, 128), nn.ReLU()])
        network = nn.Sequential(body, nn.Linear(128, len(training.label_names))).to(device)
    labels = torch.as_tensor(training.labels)

    def sample_batch() -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(training), (128,))
        return training.take(rows.numpy()).to(device), labels[rows].to(device)

    def compute_loss(batch: Tensor, targets: Tensor) -> Tensor:
        # Smoothed, the loss has a positive minimum, which keeps logits bounded.
        return cross_entropy(
            network(_to_unit_range(batch, config)), targets, label_smoothing=smoothing
        )

    task = Task(network, sample_batch, compute_loss)
    Trainer(task, CLASSIFIER_SCHEDULE, Backend()).run(title="Training a classifier")
    return Features(
        "a small classifier",
        lambda batch: body(_to_unit_range(batch.to(device), config)),
        lambda features: network[1](features).softmax(1),
    )


def _to_unit_range(batch: Tensor, config: ModelConfig) -> Tensor:
    return Scaling(config).to(batch.device).to_unit_range(batch).nan_to_num(0.5)
