"""Scores of samples and morphs, and the variational GON beside a VAE."""

import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import gon
from eval.accuracy import ROWS, Method, load_accuracy_run
from eval.autoencoder import VariationalAutoencoder
from eval.common import PICTURES, RUNS, run_subcommand, save_results
from eval.downstream import train_temporary
from gon.data import read
from gon.data.splits import split_validation
from gon.evaluation.features import train_classifier
from gon.evaluation.samples import SampleScorer, compute_frechet_distance, find_nearest_distances
from gon.outputs.previews import make_image_grid
from gon.storage.runs import load_splits
from gon.utils.pca import compute_pca

MORPH_COLUMNS = "confident middle frames", "largest step", "length", "seconds"


def measure_priors(
    row: str,
    count: int = 10_000,
    flow_seconds: tuple[float, ...] = (120,),
    method: Method = "siren",
    device: str = "auto",
) -> None:
    """Score samples against the test set, for a row of the accuracy table such as mnist-32."""
    model, directory = load_accuracy_run(row, device, method)
    training, config = load_splits(directory)[0], model.config
    scorer = SampleScorer(model, training, read(ROWS[row][0]), count)
    rows = [{"source": title} | scores for title, scores in scorer.score_references(model).items()]
    trials = [("one Gaussian", "gaussian", None), ("mixture", "mixture", None)]
    trials += [(f"flow, {seconds:g} s", "flow", seconds) for seconds in flow_seconds]
    for title, kind, seconds in trials:
        # Without labels, "gaussian" is the single one that other implementations fit.
        model.config = replace(config, labels=()) if kind == "gaussian" else config
        start_time = time.perf_counter()
        gon.fit_prior(model, training, kind, max_seconds=seconds, flip=row.startswith("cifar"))
        duration = {"seconds to fit": round(time.perf_counter() - start_time, 1)}
        rows.append({"source": title} | scorer.score_samples(model) | duration)
    samples = torch.stack([model.sample(4, seed=label, label=label) for label in range(10)], 1)
    make_image_grid(samples.flatten(0, 1), config, 10).save(PICTURES / f"samples-{row}.png")
    gon.save(model, RUNS / f"{row}-flow.safetensors")
    print(scorer.features.name)
    save_results(f"samples/{row}", rows, device)


def measure_directory(
    data: Path, seconds: float = 120, count: int = 1000, device: str = "auto"
) -> None:
    """Score samples of a trunk that is trained on a directory of images, against those images.

    Distances to the nearest training image are relative to those of the held-out images.
    """
    directory = RUNS / data.stem
    shutil.rmtree(directory, ignore_errors=True)
    model = gon.train(data, directory, decoder="trunk", max_seconds=seconds, device=device)
    training, held_out = load_splits(directory)[0], gon.jobs.read_inputs(model, directory)
    scorer, images = SampleScorer(model, training, held_out, len(training)), training.take()
    pca = compute_pca(images.flatten(1), model.config.latent_dim)
    noise = torch.randn(count, len(pca.axes), generator=torch.Generator().manual_seed(0))
    sources = {
        "a Gaussian on PCA": (pca.mean + noise * pca.deviations @ pca.axes).clamp(0, 1),
        "the global level alone": model.render(model.prior.outline().sample(count, 0)),
        "samples": model.sample(count, 0),
        "reconstructions": model.reconstruct(training.subsample(count)),
    }

    def compute_relative_distance(points: Tensor, reference: Tensor, neighbors: Tensor) -> float:
        distance, reference_distance = (
            find_nearest_distances(queries.flatten(1), neighbors.flatten(1)).mean()
            for queries in (points, reference)
        )
        return float(distance / reference_distance)

    rows = []
    for title, signals in sources.items():
        signals = signals.cpu().view(-1, *images.shape[1:])
        features = scorer.extract([signals])
        rows.append(
            {
                "source": title,
                "frechet": compute_frechet_distance(features, scorer.training_features),
                "nearest, in features": compute_relative_distance(
                    features, scorer.held_out_features, scorer.training_features
                ),
                "nearest, in pixels": compute_relative_distance(signals, held_out.take(), images),
            }
        )
    grid = make_image_grid(sources["samples"][:32], model.config, 8)
    grid.save(PICTURES / f"samples-{data.stem}.png")
    save_results(f"samples/{data.stem}", rows, device)


def measure_morphs(pairs: int = 400, device: str = "auto") -> None:
    """Paths of 16 frames between test digits. Pixel distances are relative to the endpoints'."""
    model, directory = load_accuracy_run("mnist-32", device)
    classifier = train_classifier(load_splits(directory)[0], model.config, model.device, 0)
    endpoints, rows, previews = model.encode(read("mnist").take(slice(2 * pairs))).split(2), [], []
    spherical = partial(gon.interpolate, method="spherical")
    for title, interpolate in ("spherical", spherical), ("morph", model.interpolate):
        scores = []
        for start, end in endpoints:
            start_time = time.perf_counter()
            path = interpolate(start, end, 16)
            seconds, frames = time.perf_counter() - start_time, model.render(path)
            steps = frames.diff(dim=0).flatten(1).norm(dim=1) / frames[0].dist(frames[-1])
            is_confident = classifier.classify(classifier.extract(frames[5:11])).amax(1) > 0.9
            metrics = is_confident.float().mean(), steps.max(), steps.sum()
            scores.append([*map(float, metrics), seconds])
        means = dict(zip(MORPH_COLUMNS, np.mean(scores, 0).tolist()))
        rows.append({"path": title} | means | {"max seconds": max(score[-1] for score in scores)})
        previews.append(
            torch.stack([model.render(interpolate(*pair, 16)) for pair in endpoints[:3]])
        )
    frames = torch.stack(previews, 1).flatten(0, 2)
    make_image_grid(frames, model.config, 16).save(PICTURES / "morphs.png")
    save_results("morphs", rows, device)


def measure_variational(steps: int = 1500, width: int = 64, device: str = "auto") -> None:
    """Test ELBO on MNIST, with the same convolutional decoder, likelihood, batches and steps."""
    options = {"decoder": "conv", "width": width, "steps": steps, "precision": "float32"}
    model = train_temporary("mnist", device, variational=True, **options)[0]
    training, test = split_validation(read("mnist:train"))[0].take().to(model.device), read("mnist")
    torch.manual_seed(0)
    decoder = gon.GON.from_config(model.config).decoder
    vae = VariationalAutoencoder(model.config, decoder).to(model.device)

    def compute_loss(vae: VariationalAutoencoder) -> Tensor:
        """Non-negative, as the trainer's divergence check assumes."""
        return vae.max_elbo - vae.compute_elbo(training[torch.randint(len(training), (64,))])

    gon.optimise(vae, compute_loss, steps=steps, lr=3e-3)
    with torch.no_grad():
        elbos = [vae.compute_elbo(batch.to(model.device)) for batch in test.take().split(100)]
    rows = [
        {"model": title, "test ELBO": elbo, "weights": sum(w.numel() for w in network.parameters())}
        for title, elbo, network in [
            ("variational GON", gon.evaluate(model, test, ssim=False)["elbo"], model),
            ("VAE", float(torch.stack(elbos).mean()), vae),
        ]
    ]
    make_image_grid(model.sample(24, 0), model.config, 8).save(PICTURES / "variational.png")
    save_results("variational", rows, device)


if __name__ == "__main__":
    run_subcommand(measure_priors, measure_directory, measure_morphs, measure_variational)
