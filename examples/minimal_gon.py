"""A Gradient Origin Network in plain PyTorch: the model of `gon train --preset paper`."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.utils import save_image

LATENT_DIM, WIDTH, DEPTH, FREQUENCY = 32, 256, 4, 30
BATCH_SIZE, LEARNING_RATE, STEPS = 64, 1e-4, 3000
STEP_SCALE = 1 / 64  # the paper averages the inner loss over a batch of 64
DIGITS = Path(__file__).parents[1] / "gon/data/mnist_sample.npz"


class GON(nn.Module):
    """A SIREN from (row, column, latent) to a pixel. Images are (N, 1, size, size) in [0, 1]."""

    def __init__(self, size: int = 28) -> None:
        super().__init__()
        axis = (2 * torch.arange(size) + 1) / size - 1
        self.register_buffer("coordinates", torch.cartesian_prod(axis, axis))  # pixel centers
        first = nn.Linear(2 + LATENT_DIM, WIDTH)
        hidden = [nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH - 1)]
        self.layers, self.head = nn.ModuleList([first, *hidden]), nn.Linear(WIDTH, 1)
        # SIREN's weight ranges keep each layer's phases at about unit variance.
        nn.init.uniform_(first.weight, -1 / first.in_features, 1 / first.in_features)
        bound = math.sqrt(6 / WIDTH) / FREQUENCY
        for layer in *hidden, self.head:
            nn.init.uniform_(layer.weight, -bound, bound)
        nn.init.uniform_(first.bias, -1 / math.sqrt(2), 1 / math.sqrt(2))
        for layer in hidden:
            nn.init.uniform_(layer.bias, -1.25 / FREQUENCY, 1.25 / FREQUENCY)
        nn.init.zeros_(self.head.bias)

    def decode(self, latents: Tensor) -> Tensor:
        coordinates = self.coordinates.expand(len(latents), -1, -1)
        pixel_count = coordinates.shape[1]
        hidden = torch.cat([coordinates, latents[:, None].expand(-1, pixel_count, -1)], dim=-1)
        for layer in self.layers:
            hidden = torch.sin(FREQUENCY * layer(hidden))
        return self.head(hidden).view(len(latents), 1, math.isqrt(pixel_count), -1)

    def encode(self, images: Tensor) -> Tensor:
        """There is no encoder network: the latent is the negative gradient of the loss at zero."""
        origin = images.new_zeros(len(images), LATENT_DIM, requires_grad=True)
        inner_loss = (self.decode(origin) - images).square().sum()
        # create_graph=True lets the outer loss train the weights through this gradient.
        (gradient,) = torch.autograd.grad(inner_loss, origin, create_graph=True)
        return -STEP_SCALE * gradient

    def compute_loss(self, images: Tensor) -> Tensor:
        return (self.decode(self.encode(images)) - images).square().mean()


def main(steps: int = STEPS, out: Path = Path("runs/examples")) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with np.load(DIGITS) as digits:
        train_images = torch.tensor(digits["train_images"], device=device)[:, None] / 255
        test_images = torch.tensor(digits["test_images"][:16], device=device)[:, None] / 255
    model = GON().to(device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for step in range(1, steps + 1):
        loss = model.compute_loss(train_images[torch.randperm(len(train_images))[:BATCH_SIZE]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step in (1, steps):
            print(f"step {step}: mean squared error {loss.item():.4f}")
    out.mkdir(parents=True, exist_ok=True)
    reconstructions = model.decode(model.encode(test_images)).detach()
    save_image(torch.cat([test_images, reconstructions]), out / "minimal_gon.png", nrow=16)
    print(out / "minimal_gon.png")


if __name__ == "__main__":
    main()
