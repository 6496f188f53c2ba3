"""Tasks on a trained model, from any input to a result, which the commands call."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from gon.api.callbacks import fit_prior
from gon.api.model import GON, load, save
from gon.baselines import score_baselines
from gon.config import Reading
from gon.data import SignalDataset, resolve_size
from gon.evaluation.metrics import compute_example_errors, evaluate
from gon.outputs import previews
from gon.resolution import NativeResolution
from gon.storage import get_model_path, runs
from gon.utils.errors import GonError, check_count, format_shape, require_extra
from gon.utils.files import RESUME_FILE


def read_inputs(
    model: GON, run: str | Path, data: Any = None, reading: Reading = Reading(), **options: Any
) -> SignalDataset:
    """Read `data` or, if it is None or empty, the run's held-out examples."""
    is_empty = data is None or (isinstance(data, list | tuple) and not data)
    return model.read(runs.HeldOut.load(run).signals if is_empty else data, reading, **options)


def find_model(run: Path, device: str, matches: Callable[[GON], bool]) -> GON:
    """Load the run's model or, if only that `matches`, one that the run has archived."""
    model, paths = load(run, device), get_model_path(run).parent.glob("model-*.safetensors")
    archived = (load(path, device) for path in paths)
    return model if matches(model) else next(filter(matches, archived), model)


def encode_set(model: GON, data: Any, refine: int = 0) -> dict[str, np.ndarray]:
    """The arrays that `gon encode` writes for `data`, with `refine` L-BFGS steps on each latent.

    They are `latents` (N, K), `names`, `errors` (each SSE at the model's size) and any `labels`, in
    the input's order. A native model adds `sizes`, and pads shorter latents with NaN.

    Example:
        >>> gon.jobs.encode_set(model, images)["errors"].shape
        (8,)
    """
    signals, latents, errors = model.read(data), [], []
    for batch in model.resolution.resize_for_encoder(signals).iter_batches("Encoding"):
        latents.append(model.encode_batch(batch, refine))
        output = model.render(latents[-1], batch.shape[2:])
        errors.append(compute_example_errors(output, batch, model))
    dim = max(chunk.shape[1] for chunk in latents)
    latents = [pad(chunk, [0, dim - chunk.shape[1]], value=math.nan) for chunk in latents]
    arrays = {"latents": torch.cat(latents).cpu().numpy(), "names": np.array(signals.names)}
    arrays["errors"] = torch.cat(errors).cpu().numpy()
    if isinstance(model.resolution, NativeResolution):
        arrays["sizes"] = np.array(
            [size for size, count in signals.get_size_runs() for _ in range(count)]
        )
    if signals.labels is not None:
        names = np.array(signals.label_names)
        is_integer = all(x.isdecimal() and x == str(int(x)) and len(x) < 18 for x in names)
        arrays["labels"] = (names.astype(np.int64) if is_integer else names)[signals.labels]
    return arrays


def encode_keyframes(
    model: GON, run: Path, count: int | None, data: Any, reading: Reading, size: Any = None
) -> tuple[Tensor, tuple[int, ...]]:
    """Return the latents of the first `count` inputs, and the size that they were encoded at.

    Without `data`, use the held-out examples or, if the run has too few, samples.
    """
    check_count("count", 1 if count is None else count)
    if data or runs.HeldOut.get_path(run).exists():
        signals = read_inputs(model, run, data, reading).subset(slice(count))
        if data or len(signals) >= min(4, count or 4):
            size = size or model.resolution.get_decode_size(signals.sizes[0], model.config.size)
            return model.encode_dataset(signals.resize(size)), size
    return model.sample_latents(count or 4, seed=0), model.config.size


def sample_labeled(model: GON, count: int, seed: int | None, **options: Any) -> SignalDataset:
    """Sample a label for each index, and then `model.sample` a signal with that label."""
    check_count("count", count)
    prior, label = model.get_prior(), options.pop("label", None)
    names = tuple(name for name in prior.label_names if name in model.config.labels)
    weights = prior.frequencies[: len(names)].cpu().double().numpy()
    generator = np.random.default_rng(seed and seed % 2**63)
    seeds = [seed] * len(names) if label else generator.integers(2**62, size=len(names)).tolist()
    labels = generator.choice(len(names), count, p=weights / weights.sum())
    labels = np.full(count, prior.get_label_index(label)) if label else labels
    samples = model.new_zeros(count, 1, *model.get_output_size(count, options.get("size")))
    for i in set(labels.tolist()):
        rows = np.flatnonzero(labels == i).tolist()
        samples[rows] = model.sample(len(rows), seeds[i], label=names[i], **options)
    return SignalDataset(samples, "samples", None, labels, names)


def refit_prior(
    run: Path, data: Any, reading: Reading, out: Any, force: bool, device: str, **options: Any
) -> None:
    """Fit a prior to `data` or the training data. Without `out`, archive and replace the model."""
    model, directory = load(run, device), get_model_path(run).parent
    with contextlib.nullcontext() if out else runs.lock_run_directory(directory, may_exist=True):
        if (directory / RESUME_FILE).exists():
            recipe = runs.Checkpoint.load(directory).settings.recipe
            options |= {"flip": recipe.flip, "shift": recipe.shift}
        signals = model.read(data, reading, split="train") if data else runs.load_splits(run)[0]
        previous_steps = model.prior.steps if model.prior else 0
        fit_prior(model, signals, **options)
        del model.sources["prior"]
        if data:
            model.sources["prior"] = runs.Source().locate(data if data[1:] else data[0], reading)
        if not (out or force) and 0 < (steps := model.get_prior().steps) < previous_steps:
            raise GonError(
                f"the flow of {run} trained for {previous_steps:,} steps, and the new one for only "
                f"{steps:,}; raise --steps or --max-seconds, or pass --out or --force"
            )
        if not out:
            load(run).archive(directory)
        save(model, out or run)


def latent_map(model: GON, latents: Tensor) -> Tensor:
    """Embed (N, K) latents, or their global level, in the unit square with t-SNE, as (N, 2).

    Example:
        >>> gon.jobs.latent_map(model, model.encode(images)).shape
        torch.Size([8, 2])
    """
    from sklearn.manifold import TSNE  # slow to import

    points = model.layout.check_latents(latents)[:, : model.layout.leading_dim].cpu().float()
    positions = pad(points, [0, 1])[:, :2]
    if len(points.unique(dim=0)) > 4 and points.shape[1] > 2:
        embedding = TSNE(perplexity=min(30, len(points) / 4), max_iter=500, random_state=0)
        positions = torch.from_numpy(embedding.fit_transform(points.numpy()))
    low, high = positions.aminmax(dim=0)
    return ((positions - low) / (high - low)).nan_to_num(0.5)


def compare(model: GON, run: str | Path, data: Any = None, refine: int = 0) -> dict[str, Any]:
    """`gon.evaluate` on `data` or the run's held-out examples, with the `size` of the scoring.

    `baselines` holds the same scores for "mean" and for "pca", which the directory `run` stores.

    Example:
        >>> scores = gon.jobs.compare(model, "runs/digits", images)
        >>> scores["sse"] < scores["baselines"]["mean"]["sse"]
        True
    """
    signals = read_inputs(model, run, data)
    pca = runs.HeldOut.load(run).pca if runs.HeldOut.get_path(run).exists() else None
    sizes = sorted(signals.sizes, key=math.prod)
    scores = evaluate(model, signals, refine) | {"data": signals.source, "examples": len(signals)}
    scores["size"] = " to ".join(map(format_shape, dict.fromkeys([sizes[0], sizes[-1]])))
    baselines = score_baselines(pca, signals, model.config) if pca else {}
    return scores | {"latents": model.config.latent_dim, "baselines": baselines}


def score_samples(
    model: GON, run: str | Path, count: int, data: Any = None, training: Any = None
) -> dict[str, Any]:
    """Score `count` samples against held-out data, with the scores of real examples."""
    with require_extra("scores"):
        from gon.evaluation.samples import SampleScorer

    splits = runs.load_splits(run, training, "--training-data")[0], read_inputs(model, run, data)
    training, held_out = map(model.resolution.resize_for_prior, splits)
    scorer = SampleScorer(model, training, held_out, count)
    rows = {"samples": scorer.score_samples(model)}
    return {"features": scorer.features.name, "scores": scorer.score_references(model) | rows}


def render_comparison(
    model: GON, signals: SignalDataset, size: Any = None, refine: int = 0
) -> Image.Image:
    """Render inputs beside their reconstructions, at `size` or at the preview size."""
    originals, results = list[Tensor](), list[Tensor]()
    for batch in map(signals.subset, signals.iter_slices()):
        input_size = batch.shape[1:]
        max_length = previews.MAX_PREVIEW_LENGTH if len(input_size) > 1 else input_size[0]
        target = resolve_size(size or min(max(input_size), max_length), input_size)
        previews.check_drawable(len(signals), target)
        reduced = tuple(map(min, input_size, target)) if len(target) > 1 else input_size
        originals += replace(batch, framing="stretch").resize(reduced).take().cpu()
        results += torch.cat(list(model.iter_reconstructions(batch, target, refine))).cpu()
    versions = originals, results
    return previews.make_comparison_grid(versions, model.config, signals.names, zoom=not size)


def anomalies(
    model: GON, data: Any, count: int = 16
) -> tuple[list[tuple[str, float]], Image.Image]:
    """Every input's name and score, highest first; and an image of the `count` highest.

    The scores are those of `model.anomalies`, or the SSE if the model cannot be calibrated.

    Example:
        >>> ranking, image = gon.jobs.anomalies(model, torch.cat([images, 1 - images[:1]]))
        >>> ranking[0][0]
        '8'
    """
    check_count("count", count)
    signals = model.read(data, allow_outliers=True)
    if model.detector or model.run_directory:
        from gon.applications.anomalies.heat_maps import draw_highest  # imports matplotlib

        result = model.get_detector().detect(model, signals, false_alarms=0.05)
        scores = result.scores.cpu().numpy()
        image = draw_highest(model, model.get_detector(), signals, result, count)
    else:
        scores = encode_set(model, signals)["errors"]
        image = render_comparison(model, signals.subset(np.argsort(-scores, kind="stable")[:count]))
    return sorted(zip(signals.names, scores.tolist()), key=lambda pair: -pair[1]), image
