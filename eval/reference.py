"""The reference implementation: the latent copied to every pixel, and nine passes a step."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gon
from gon.optimization.backend import Backend
from gon.optimization.cuda_graph import capture_graphs
from gon.utils.devices import has_bfloat16


class ReferenceGON(nn.Module):
    """The same function as `model`, a SIREN without anchors, with its own copy of the weights."""

    def __init__(self, model: gon.GON) -> None:
        super().__init__()
        decoder = copy.deepcopy(model.decoder)
        self.config, self.layout = model.config, model.layout
        self.layers, self.head = decoder.siren.layers, decoder.siren.head
        latent_weights = decoder.latent_weight.split(self.config.width)
        self.joined_count = len(latent_weights)
        for layer, latent_weight in zip(self.layers, latent_weights):
            layer.weight = nn.Parameter(torch.cat([layer.weight, latent_weight], 1))
        dtype = self.head.weight.dtype
        coords = gon.coordinate_grid(self.layout.cell_size, device=model.device, dtype=dtype)
        self.register_buffer("coords", coords)

    def forward(self, latents: Tensor) -> Tensor:
        """(N, K) to (N, cells, points, C)."""
        inputs = self.layout.gather_neighbors(latents)[:, :, None]
        inputs = inputs.expand(-1, -1, len(self.coords), -1)
        hidden = self.coords.expand(*inputs.shape[:2], -1, -1)
        for index, layer in enumerate(self.layers):
            if index < self.joined_count:
                hidden = torch.cat([hidden, inputs.to(hidden.dtype)], -1)
            hidden = torch.sin(30 * layer(hidden))
        return self.head(hidden)

    def encode(self, images: Tensor, is_functional: bool = False) -> Tensor:
        targets = self.layout.to_cells(images)
        origin = images.new_zeros(len(images), self.config.latent_dim)

        def compute_error(latents: Tensor) -> Tensor:
            return (self(latents) - targets).square().sum()

        if is_functional:  # the only form of a double backward pass that torch.compile accepts
            return -self.config.step_scale * torch.func.grad(compute_error)(origin)
        with torch.enable_grad():
            error = compute_error(origin.requires_grad_())
        (gradient,) = torch.autograd.grad(error, origin, create_graph=torch.is_grad_enabled())
        return -self.config.step_scale * gradient

    def compute_loss(self, images: Tensor, is_functional: bool = False) -> Tensor:
        prediction = self(self.encode(images, is_functional))
        return (prediction - self.layout.to_cells(images)).square().mean()


def make_reference_step(model: gon.GON, images: Tensor, is_optimized: bool) -> Callable[[], None]:
    """Eager float32; or, optimized: compiled, in bfloat16 where native, and in a CUDA graph."""
    network, device = ReferenceGON(model), model.device.type
    use_graph = is_optimized and device == "cuda"
    use_bfloat16 = is_optimized and has_bfloat16(model.device)
    optimizer = torch.optim.Adam(
        network.parameters(), 1e-5, fused=is_optimized or None, capturable=use_graph
    )
    compute_loss = Backend(compile=is_optimized).wrap(network.compute_loss)

    def take_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            loss = compute_loss(images, is_optimized)
        loss.backward()
        optimizer.step()

    if not use_graph:
        return take_step
    (graph,) = capture_graphs(take_step)
    return lambda keep_alive=take_step: graph.replay()
