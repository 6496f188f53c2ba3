"""How good samples are, and whether they are copies."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from tqdm import tqdm

from gon.data import SignalDataset
from gon.evaluation.features import choose_features
from gon.model import BaseGON
from gon.utils.errors import check_count

NEIGHBOR_RANK = 3  # a set's manifold is the balls out to each point's third neighbor
BATCH_SIZE = 64
MAX_TRAINING_COUNT = 60_000


class SampleScorer:
    """Scores sets of signals against the held-out ones, in one feature space."""

    def __init__(
        self, model: BaseGON, training: SignalDataset, held_out: SignalDataset, count: int
    ) -> None:
        check_count("samples", count, minimum=NEIGHBOR_RANK + 1)
        self.count, self.held_out = count, held_out.subsample(count)
        check_count("held-out examples", len(self.held_out), minimum=NEIGHBOR_RANK + 1)
        self.features = choose_features(training, model.config, model.device)
        self.label_names = training.label_names
        # DINOv2 is too slow to look at more of the training set than at the samples.
        self.training = training.subsample(MAX_TRAINING_COUNT if self.features.classify else count)
        self.held_out_features = self.extract(self.held_out.iter_batches())
        self.training_features = self.extract(self.training.iter_batches())

    def score_references(self, model: BaseGON) -> dict[str, dict[str, float]]:
        """Bounds on the scores of samples: real examples, and their reconstructions."""
        # Of training examples: the held-out ones' would be scored against themselves.
        subset = self.training.subsample(self.count)
        reconstructions = model.iter_reconstructions(subset)
        is_in_subset = torch.isin(torch.as_tensor(self.training.rows), torch.as_tensor(subset.rows))
        return {
            "held-out examples": {
                "nearest": float(
                    find_nearest_distances(self.held_out_features, self.training_features).mean()
                )
            },
            "training examples": self._compare_with_held_out(self.training_features[is_in_subset]),
            "reconstructions": self._compare_with_held_out(self.extract(reconstructions)),
        }

    def score_samples(self, model: BaseGON) -> dict[str, float]:
        latents = model.sample_latents(self.count, seed=0)
        features = self.extract(map(model.render, latents.split(BATCH_SIZE)))
        scores = self._compare_with_held_out(features)
        scores["nearest"] = float(find_nearest_distances(features, self.training_features).mean())
        if self.features.classify and model.config.labels:
            count, matches = max(1, self.count // len(self.label_names) // 4), []
            for index, name in enumerate(self.label_names):
                if not model.prior or name not in model.prior.label_names:
                    continue
                label_features = self.extract([model.sample(count, seed=index, label=name)])
                with torch.no_grad():
                    matches.append(self.features.classify(label_features).argmax(1) == index)
            if matches:
                scores["label_agreement"] = float(torch.cat(matches).float().mean())
        return scores

    @torch.no_grad()
    def extract(self, batches: Iterable[Tensor]) -> Tensor:
        chunks = (chunk for batch in batches for chunk in batch.split(BATCH_SIZE))
        bar = tqdm(chunks, "Extracting features", unit="batch", delay=2, leave=False, mininterval=1)
        return torch.cat([self.features.extract(chunk) for chunk in bar])

    def _compare_with_held_out(self, features: Tensor) -> dict[str, float]:
        return {
            "frechet": compute_frechet_distance(features, self.held_out_features),
            "precision": compute_coverage(features, self.held_out_features),
            "recall": compute_coverage(self.held_out_features, features),
        }


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to two sets of features."""
    extractor = nn.Identity()
    extractor.num_features = first.shape[1]  # type: ignore[assignment]
    metric = FrechetInceptionDistance(extractor).to(first.device)
    metric.update(first, real=False)
    metric.update(second, real=True)
    return float(metric.compute())


def compute_coverage(points: Tensor, manifold: Tensor) -> float:
    """The fraction of points that lie on another set's manifold (Kynkäänniemi et al., 2019)."""
    radii = find_nearest_distances(manifold, manifold, NEIGHBOR_RANK + 1)  # rank 1 is the point
    inside = [(torch.cdist(chunk, manifold) <= radii).any(1) for chunk in points.split(512)]
    return float(torch.cat(inside).float().mean())


def find_nearest_distances(points: Tensor, others: Tensor, rank: int = 1) -> Tensor:
    distances = (torch.cdist(chunk, others) for chunk in points.split(512))
    return torch.cat([block.topk(rank, largest=False).values[:, -1] for block in distances])
