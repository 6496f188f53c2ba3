"""Learn a signed distance function from oriented points, and export its surface as a mesh."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import trimesh
import tyro
from skimage.measure import marching_cubes
from torch import Tensor

import gon
from examples.common import OUTPUT_DIRECTORY, save_figure

MAJOR_RADIUS, MINOR_RADIUS = 0.55, 0.25


def compute_torus_distance(points: Tensor) -> Tensor:
    return torch.hypot(points[:, :2].norm(dim=1) - MAJOR_RADIUS, points[:, 2]) - MINOR_RADIUS


def sample_torus(count: int) -> tuple[Tensor, Tensor]:
    points = (2 * torch.rand(count, 3) - 1).requires_grad_()
    distance = compute_torus_distance(points)
    normals = gon.gradient(distance, points)
    return (points - distance[:, None] * normals).detach(), normals.detach()


def read_point_cloud(path: Path) -> tuple[Tensor, Tensor]:
    """A PLY file with normals, or text with x y z nx ny nz on each line."""
    if path.suffix.lower() == ".ply":
        with path.open("rb") as file:
            cloud = trimesh.exchange.ply.load_ply(file)
        columns = np.hstack(
            [cloud[name] for name in ("vertices", "vertex_normals") if name in cloud]
        )
    else:
        columns = np.loadtxt(path, encoding="utf-8-sig", ndmin=2)
    if columns.shape[1] < 6:
        raise SystemExit(f"{path} has no normals")
    # In float64 until they are centered, since scans often lie far from the origin.
    points, normals = torch.tensor(columns[:, :6], dtype=torch.float64).chunk(2, 1)
    return points, torch.nn.functional.normalize(normals)


def main(
    cloud: Path | None = None, steps: int = 1500, resolution: int = 96, out: Path = OUTPUT_DIRECTORY
) -> None:
    """Without a cloud, the shape is a torus, whose true distance is known."""
    torch.manual_seed(0)
    points, normals = read_point_cloud(cloud) if cloud else sample_torus(20_000)
    center, size = (points.amax(0) + points.amin(0)) / 2, (points.amax(0) - points.amin(0)).max()
    points, normals = (1.6 * (points - center) / size).float(), normals.float()

    def compute_loss(network: gon.Siren) -> Tensor:
        indices, volume_points = torch.randint(len(points), (1024,)), 2 * torch.rand(1024, 3) - 1
        value, gradient, _ = network.derivatives(
            torch.cat([points[indices], volume_points]), order=1
        )
        on_surface, off_surface = value.chunk(2)
        eikonal = (gradient.norm(dim=2) - 1).abs().mean()
        normal_error = (gradient[:1024, 0] - normals[indices]).norm(dim=1).mean()
        off_surface_penalty = (-50 * off_surface.abs()).exp().mean()
        return 10 * on_surface.abs().mean() + normal_error + eikonal + off_surface_penalty

    network = gon.Siren(3, 1, width=96, depth=3, frequency=4)
    gon.optimise(network, compute_loss, steps=steps, lr=3e-4)

    with torch.no_grad():
        grid = gon.coordinate_grid([resolution] * 3)
        volume = torch.cat([network(chunk) for chunk in grid.split(8192)]).view([resolution] * 3)
        print(f"mean distance at the points: {network(points).abs().mean() / 1.6:.3%} of the size")
    voxel_vertices, faces, *_ = marching_cubes(volume.numpy(), 0)
    vertices = torch.tensor((2 * voxel_vertices + 1) / resolution - 1) * size / 1.6 + center
    if not cloud:
        errors = compute_torus_distance(vertices).abs() / size
        print(f"surface error: mean {errors.mean():.3%}, worst {errors.max():.3%} of the size")

    figure = plt.figure(figsize=(6, 3), layout="tight")
    surface = figure.add_subplot(121, projection="3d")
    surface.plot_trisurf(*vertices.T.numpy(), triangles=faces, antialiased=False)
    surface.set_aspect("equal")
    surface.axis("off")
    cross_section = figure.add_subplot(
        122, title="distance in a slice", xticks=[], yticks=[], aspect="equal"
    )
    cross_section.contourf(
        volume[..., resolution // 2], 15, cmap="RdBu", norm=plt.matplotlib.colors.CenteredNorm()
    )
    save_figure(figure, out / "signed_distance.png")
    trimesh.Trimesh(vertices.numpy(), faces).export(out / "surface.obj")


if __name__ == "__main__":
    tyro.cli(main)
