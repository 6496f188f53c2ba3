"""Paths through likely latents. The encoder is affine, so a straight one is only a cross-fade."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor
from torch.nn.functional import pad

from gon.model import BaseGON
from gon.priors import Prior
from gon.utils.cache import get_cached
from gon.utils.pca import compute_pca

MAX_NODES, MAX_NODE_VALUES, TEMPERATURE = 4000, 2**22, 0.6
AXIS_COUNT, NEIGHBOR_COUNT = 48, 25
HUB_COUNTS = (200, NEIGHBOR_COUNT)  # the first nodes link only to each other, which joins clusters
COST_EXPONENT = 3  # of an edge's length, so that several short edges cost less than one long one
POINT_COUNT, SMOOTHING_PASSES = 48, 40  # of the polyline that is decoded to measure a path
MAX_RESAMPLING = 0.7  # of the grid of two levels, at the path's midpoint


def find_graph_path(model: BaseGON, prior: Prior, ends: Tensor, steps: int) -> Tensor:
    """(steps, K) latents between the (2, K) `ends`, along the cheapest path through samples."""
    layout, dim = model.layout, model.layout.leading_dim
    graph = get_cached(prior, lambda: NeighborGraph(prior.outline(), dim))
    path = graph.find_path(ends[:, :dim])
    path = _resample_evenly(path, path, POINT_COUNT)
    for _ in range(SMOOTHING_PASSES):
        path = torch.cat([path[:1], (path[:-2] + 2 * path[1:-1] + path[2:]) / 4, path[-1:]])
    if dim < layout.dim:
        # Each end's grid fades out along the path, and the prior generates a new one, unless the
        # ends are close enough to share theirs.
        distance = float(path[0].dist(path[-1]) / (1e-12 + graph.pca.deviations.norm()))
        distance = min(1, distance**2)
        times = torch.linspace(0, 1, POINT_COUNT).to(ends)
        path = model.complete_latents(pad(path, [0, layout.dim - dim]))
        weights = torch.stack([1 - times, times], 1) ** (1 + distance)
        path = path + weights @ (model.complete_latents(ends) - path[:: POINT_COUNT - 1])
        path = prior.resample_grid(path, distance * MAX_RESAMPLING * 4 * times * (1 - times))
    return _resample_evenly(path, model.scaling.to_unit_range(model.render(path)), steps)


class NeighborGraph:
    """Samples of a prior, each joined to its nearest neighbors along their principal axes."""

    def __init__(self, prior: Prior, dim: int) -> None:
        count = max(2 * NEIGHBOR_COUNT, min(MAX_NODES, MAX_NODE_VALUES // prior.latent_dim))
        samples = prior.sample(count, seed=0, temperature=TEMPERATURE)[:, :dim].cpu()
        self.pca = compute_pca(samples[:1000], AXIS_COUNT)
        self.points = self.pca.encode(samples)
        self.edges = _find_neighbors(self.points, self.points)
        for count in HUB_COUNTS:
            for edges, hub_edges in zip(
                self.edges, _find_neighbors(self.points[:count], self.points[:count])
            ):
                edges[:count] = hub_edges

    def find_path(self, ends: Tensor) -> Tensor:
        """The cheapest path between two latents. Off the principal axes, it is straight."""
        end_points, first = self.pca.encode(ends.cpu()), len(self.points)
        points = torch.cat([self.points, end_points])
        lengths, targets = map(torch.cat, zip(self.edges, _find_neighbors(end_points, points)))
        targets[first, 0], lengths[first, 0] = first + 1, end_points[0].dist(end_points[1])
        starts = np.arange(len(points) + 1) * NEIGHBOR_COUNT
        costs = (lengths.double() ** COST_EXPONENT).flatten().numpy()
        graph = csr_array((costs, targets.flatten().numpy(), starts), (len(points), len(points)))
        previous, nodes = dijkstra(graph, False, first, return_predecessors=True)[1], [first + 1]
        while nodes[-1] != first:
            nodes.append(previous[nodes[-1]])
        path = points[nodes[::-1]]
        times = _compute_arc_length(path)[:, None]
        offset = (path - end_points[0].lerp(end_points[1], times)) @ self.pca.axes
        return ends[0].lerp(ends[1], times.to(ends)) + offset.to(ends)


def _find_neighbors(points: Tensor, others: Tensor) -> tuple[Tensor, ...]:
    """Each point's distances to the nearest of the others, and their rows."""
    distances = (torch.cdist(chunk, others) for chunk in points.split(256))
    nearest = (block.topk(NEIGHBOR_COUNT, largest=False) for block in distances)
    return tuple(map(torch.cat, zip(*nearest)))


def _compute_arc_length(features: Tensor) -> Tensor:
    """The fraction of a polyline's length that lies before each of its points."""
    lengths = features.nan_to_num().flatten(1).diff(dim=0).norm(dim=1) + 1e-12
    return pad(lengths.cumsum(0) / lengths.sum(), [1, 0])


def _resample_evenly(path: Tensor, features: Tensor, count: int) -> Tensor:
    """`count` points on a polyline, equally spaced in the `features` of its vertices."""
    progress = _compute_arc_length(features).cpu().numpy()
    indices = np.interp(np.linspace(0, 1, count), progress, np.arange(len(path)))
    previous = torch.from_numpy(indices).long().clamp(max=len(path) - 2)
    weights = (torch.from_numpy(indices) - previous).to(path)
    return path[previous].lerp(path[previous + 1], weights[:, None])
