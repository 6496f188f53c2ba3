"""The paper's ablation: a detached gradient, and more than one inner step."""

import time
from functools import partial

import torch
import tyro
from torch import Tensor

import gon
from eval.common import save_results
from gon.data.splits import split_validation

VARIANTS = {
    "one step": {"step_count": 1},
    "one step, detached": {"step_count": 1, "detach": True},
    "two steps": {"step_count": 2},
    "three steps": {"step_count": 3},
}


def reconstruct(model: gon.GON, images: Tensor, step_count: int, detach: bool = False) -> Tensor:
    latents = images.new_zeros(len(images), model.config.latent_dim)
    scale = model.config.step_scale * images[0].numel()
    for _ in range(step_count):
        step = gon.origin_latent(
            lambda z, start=latents: model.decoder(start + z), images, latents.shape[1], scale=scale
        )
        latents = latents + (step.detach() if detach else step)
    return model.decoder(latents)


def main(steps: int = 500, width: int = 64, batch_size: int = 16, device: str = "cpu") -> None:
    """MNIST with a latent of 32 dimensions, for an equal number of training steps."""
    training = split_validation(gon.data.read("mnist:train"))[0].take().to(device)
    test, rows = gon.data.read("mnist:test").take().to(device), []

    def compute_loss(model: gon.GON, **variant: int) -> Tensor:
        images = training[torch.randint(len(training), (batch_size,))]
        return (reconstruct(model, images, **variant) - images).square().mean()

    for title, variant in VARIANTS.items():
        torch.manual_seed(0)
        model = gon.GON((1, 28, 28), width=width, step_scale=1 / 32).to(device)
        row, start_time = {"inner loop": title}, time.perf_counter()
        try:
            gon.optimise(model, partial(compute_loss, **variant), steps=steps, lr=4e-4)
        except gon.Diverged:
            row["inner loop"] += " (diverged; its best state)"
        row["seconds"] = round(time.perf_counter() - start_time)
        with torch.no_grad():
            outputs = torch.cat([reconstruct(model, batch, **variant) for batch in test.split(20)])
        sse = (outputs.clamp(0, 1) - test).square().sum() / len(test)
        rows.append(row | {"test SSE": float(sse)})
    save_results("ablation", rows, device)


if __name__ == "__main__":
    tyro.cli(main)
