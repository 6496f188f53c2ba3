"""Sines against ReLU, tanh and Fourier features, on values, gradients and Laplacians."""

import contextlib
import statistics
from itertools import pairwise

import torch
import tyro
from torch import Tensor, nn

import gon
from eval.common import save_results
from examples.common import compute_psnr, compute_relative_error, load_photograph
from gon.spectral import gradient_field, laplacian_field

METHODS = ("sine", "sine, default initialization", "relu", "tanh", "fourier")
LEARNING_RATES = (1e-4, 4e-4, 1.6e-3, 6e-3, 2.5e-2, 0.1, 0.4)
SEEDS, TUNING_SEED = [0, 1, 2], 3
IMAGE_SIZE, BATCH_SIZE, WIDTH, DEPTH = 32, 512, 64, 3


class FourierFeatures(nn.Module):
    """Fixed random frequencies (Tancik et al., 2020), in place of a first layer."""

    def __init__(self, in_features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 10 * torch.randn(in_features, width // 2))

    def forward(self, coords: Tensor) -> Tensor:
        phases = coords @ self.frequencies
        return torch.cat([phases.sin(), phases.cos()], -1)


def build_network(
    method: str, in_features: int, out_features: int, width: int, depth: int, frequency: float = 30
) -> nn.Module:
    if method.startswith("sine"):
        siren = gon.Siren(in_features, out_features, width, depth, frequency)
        if method != "sine":  # sin(Wx + b) with PyTorch's W and b; the factor of 30 is undone
            for layer in (*siren.layers, siren.head):
                layer.reset_parameters()
            for weight in siren.layers.parameters():
                weight.data /= 30
        return siren
    network = nn.Sequential()
    for sizes in pairwise([in_features] + [width] * depth):
        if method == "fourier" and not network:
            network.append(FourierFeatures(*sizes))
        else:
            network.extend([nn.Linear(*sizes), nn.Tanh() if method == "tanh" else nn.ReLU()])
    return network.append(nn.Linear(width, out_features))


def run_trial(method: str, supervise: str, lr: float, seed: int, steps: int) -> tuple[float, float]:
    """The relative error of the supervised field, and the image's PSNR after matching means."""
    image = load_photograph("camera", IMAGE_SIZE) - 0.5
    fields = {"gradient": gradient_field(image)[0], "laplacian": laplacian_field(image)}
    field = fields.get(supervise, image)
    coords, targets = gon.coordinate_grid(field.shape[1:]), field.flatten(1).T

    def predict(network: nn.Module, points: Tensor) -> Tensor:
        if supervise == "values":
            return network(points)
        points = points.clone().requires_grad_()
        return getattr(gon, supervise)(network(points), points)

    def compute_loss(network: nn.Module) -> Tensor:
        indices = torch.randint(len(coords), (BATCH_SIZE,))
        residual = predict(network, coords[indices]) - targets[indices]
        return residual.square().mean() / targets.var()

    torch.manual_seed(seed)
    network = build_network(method, 2, 1, WIDTH, DEPTH)
    with contextlib.suppress(gon.Diverged):  # which restores the best state
        gon.optimise(network, compute_loss, steps=steps, lr=lr, seed=seed)
    values = network(gon.coordinate_grid((IMAGE_SIZE, IMAGE_SIZE))).view_as(image)
    values = values + (image - values).mean()
    error = compute_relative_error(predict(network, coords), targets)
    return error, compute_psnr(values + 0.5, image + 0.5)


def main(steps: int = 400) -> None:
    """Each method uses the learning rate that is best for a separate seed."""
    rows = []
    for supervise in ("values", "gradient", "laplacian"):
        for method in METHODS:
            lr = min(
                LEARNING_RATES,
                key=lambda lr: run_trial(method, supervise, lr, TUNING_SEED, steps)[0],
            )
            errors, psnrs = zip(*(run_trial(method, supervise, lr, seed, steps) for seed in SEEDS))
            rows.append(
                {
                    "supervised": supervise,
                    "network": method,
                    "learning rate": lr,
                    "relative error": statistics.mean(errors),
                    "image PSNR": f"{statistics.mean(psnrs):.1f} ± {statistics.stdev(psnrs):.1f}",
                }
            )
    save_results("activations", rows, "cpu", seed=SEEDS)


if __name__ == "__main__":
    tyro.cli(main)
