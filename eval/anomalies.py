"""Anomaly detection beside PCA under the same scoring, and an ablation of the score's terms."""

import contextlib
import copy
import math
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

import gon
from eval.common import PICTURES, RUNS, run_subcommand, save_results
from gon.applications.anomalies import filters
from gon.applications.anomalies.calibration import fit_detector
from gon.applications.anomalies.heat_maps import draw_highest
from gon.applications.anomalies.metrics import evaluate_test_set
from gon.data import SignalDataset, read
from gon.data.splits import split_validation
from gon.latents import Layout
from gon.utils.pca import compute_pca

FALSE_ALARMS, MARK_LENGTH, PCA_RANK = 0.05, 5, 32
MAX_VALUES = 2**22  # for the calibrations that `gon.train` does not make


def get_model(name: str, data: Any, steps: int | None, device: str) -> gon.GON:
    """The default model after `steps`. It is trained once, and then loaded from `RUNS`."""
    directory = RUNS / f"anomalies-{name}-{steps}"
    if not directory.exists():  # the score does not use the prior
        gon.train(data, directory, steps=steps, prior="gaussian", device=device)
    return gon.load(directory, device)


def replace_with_pca(model: gon.GON, data: Any) -> gon.GON:
    """A calibrated copy of `model` whose encoder and decoder are PCA."""
    training, validation = split_validation(model.read(data))
    rows = training.resize(model.config.size).subsample(2000).take().flatten(1)
    pca = compute_pca(rows.to(model.device), PCA_RANK)
    linear: Any = copy.deepcopy(model)
    linear.layout = Layout(model.config.size, [1] * len(model.config.size), len(pca.axes))
    linear.encode_batch = lambda batch, refine=0: pca.encode(batch.to(model.device))
    linear.render = lambda latents: model.scaling.clamp_(
        (pca.mean + latents @ pca.axes).view(-1, *model.config.shape)
    )
    linear.detector = fit_detector(linear, training, validation, MAX_VALUES)
    return linear


def evaluate_methods(model: gon.GON, data: Any, test: SignalDataset) -> list[dict[str, Any]]:
    rows = []
    for method, scorer in ("GON", model), ("PCA", replace_with_pca(model, data)):
        result = scorer.anomalies(test, FALSE_ALARMS)
        rows.append({"method": method} | evaluate_test_set(test, result, result.maps, None))
    return rows


def label_defects(values: Any, is_defective: np.ndarray) -> SignalDataset:
    return read(values).with_labels(np.where(is_defective, "defective", "good"))


def add_marks(images: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Paint one square at a random position of each image. Return the images and the masks."""
    random, images = np.random.default_rng(0), images.clone()
    masks = torch.zeros_like(images[:, :1])
    for image, mask in zip(images, masks):
        top, left = (random.integers(length - MARK_LENGTH + 1) for length in image.shape[1:])
        window = ..., slice(top, top + MARK_LENGTH), slice(left, left + MARK_LENGTH)
        color = mean = image[window].mean((1, 2), keepdim=True)
        if kind == "black or white":
            color = (mean.mean() < 0.5).float()
        elif kind == "dark":
            color = image[window] * 0.7
        while kind == "random color" and (color - mean).abs().mean() < 0.25:
            color = torch.from_numpy(random.random(mean.shape)).float()
        image[window], mask[window] = color, 1
    return images, masks


def split_images(directory: Path) -> tuple[Tensor, Tensor]:
    """Training and test images: a random quarter, or at most 500, are for testing."""
    images = read(directory).take_raw()
    order = np.random.default_rng(0).permutation(len(images)).tolist()
    test_count = min(500, len(images) // 4)
    return images[order[test_count:]], images[order[:test_count]] / 255


def measure_marks(directory: Path, name: str, steps: int = 500, device: str = "auto") -> None:
    """Tell held-out images from the same images with a 5x5 mark."""
    training, test = split_images(directory)
    model, rows = get_model(name, training, steps, device), []
    for method, scorer in ("GON", model), ("PCA", replace_with_pca(model, training)):
        clean = scorer.anomalies(test, FALSE_ALARMS)
        for kind in "black or white", "random color":
            images, masks = add_marks(test, kind)
            marked = scorer.anomalies(images, FALSE_ALARMS)
            peaks = marked.maps.cpu().flatten(1).argmax(1, keepdim=True)
            scores = torch.cat([clean.scores, marked.scores]).cpu()
            hits = max_pool2d(masks, 3, 1, 1).flatten(1).gather(1, peaks)  # within one pixel
            rows.append(
                {
                    "marks": kind,
                    "method": method,
                    "AUROC": roc_auc_score(np.arange(len(scores)) >= len(test), scores),
                    "peak on the mark": float(hits.mean()),
                    "caught": float(marked.unusual.float().mean()),
                    "false alarms": float(clean.unusual.float().mean()),
                }
            )
    save_results(f"anomalies-{name}", rows, device)


def measure_parts(directory: Path, steps: int = 600, device: str = "auto") -> None:
    """A directory that is laid out like MVTec AD's: train/, test/ and ground_truth/."""
    model = get_model("parts", directory / "train", steps, device)
    test = model.read(directory / "test")
    save_results("anomalies-parts", evaluate_methods(model, directory / "train", test), device)
    subset, detector = test.subsample(9), model.get_detector()
    image = draw_highest(model, detector, subset, detector.detect(model, subset, FALSE_ALARMS), 9)
    image.save(PICTURES / "anomalies.png")


def get_other_digits(digit: int) -> Tensor:
    training = read("mnist:train")
    return training.subset(training.labels != digit).take_raw()


def measure_digits(steps: int = 400, held_out: tuple[int, ...] = (), device: str = "auto") -> None:
    """Train on nine digits, and tell the tenth from them."""
    test, rows = read("mnist:test"), []
    for digit in held_out or range(10):
        normal = get_other_digits(digit)
        model = get_model(f"digit{digit}", normal, steps, device)
        labeled = label_defects(test.take_raw(), np.asarray(test.labels == digit))
        rows += [{"held out": digit} | row for row in evaluate_methods(model, normal, labeled)]
    save_results("anomalies-digits", rows, device)


def measure_heartbeats(
    table: Path, count: int = 200, steps: int = 300, device: str = "auto"
) -> None:
    """Train on `count` of ECG5000's normal beats, and test on all the other rows of its file."""
    values = np.loadtxt(table, np.float32)
    beats, is_defective = values[:, None, 1:], values[:, 0] != 1
    rows = np.random.RandomState(0).permutation(np.flatnonzero(~is_defective))[:count]
    test = label_defects(np.delete(beats, rows, 0), np.delete(is_defective, rows))
    model = get_model("heartbeats", beats[rows], steps, device)
    save_results("anomalies-heartbeats", evaluate_methods(model, beats[rows], test), device)


def ablate_terms(model: gon.GON, data: Any, defects: Any) -> dict[str, float]:
    """The AUROC without each term, for validation examples against `defects(validation)`."""
    training, validation = split_validation(model.read(data))
    clean = validation.resize(model.config.size).take()
    test = torch.cat([clean, defects(clean)]).to(model.device)
    labels = np.arange(len(test)) >= len(clean)

    def get_diagonal(matrix: Tensor) -> tuple[Tensor, Tensor]:
        return matrix.diag(), torch.eye(len(matrix)).to(matrix)

    patches: dict[str, Any] = {  # a high floor makes a fitted scale constant
        "nothing": contextlib.nullcontext(),
        "brightness": mock.patch.object(filters, "NOISE_FLOOR", 1),
        "channel whitening": mock.patch.object(filters, "eigh", get_diagonal),
        "spectral whitening": mock.patch.object(filters, "SPECTRUM_FLOOR", 1e3),
        "position": mock.patch.object(filters, "DEVIATION_FLOOR", 1e3),
    }
    scores = {}
    for term, patch in reversed(patches.items()):
        with patch:
            detector = fit_detector(model, training, validation, MAX_VALUES // 2)
        statistics = torch.stack([row for row, _ in detector.iter_inputs(model, read(test))])
        scores[term] = detector.compute_scores(statistics)[0]
    count = detector.filters.count
    columns = {"boxes": range(2), "Gaussians": range(2, count), "shape": [count]}
    for term, indices in (columns | {"moments": range(count + 1, statistics.shape[1])}).items():
        disabled = statistics.index_fill(1, torch.tensor(indices, device=model.device), -math.inf)
        scores[term] = detector.compute_scores(disabled)[0]
    residuals = detector.compute_residuals(model, test)[0]
    scores["all but the pooled residual's peak"] = avg_pool2d(residuals, 5, 1).abs().amax((1, 2, 3))
    return {term: roc_auc_score(labels, values.cpu()) for term, values in scores.items()}


def measure_ablation(faces: Path, emoji: Path, tiles: Path, device: str = "auto") -> None:
    """Remove each term of the score, on validation data, with the other benchmarks' models."""
    mnist = read("mnist:train")
    sevens = mnist.subset(mnist.labels == 7).take(slice(500))
    face_images, emoji_images = split_images(faces)[0], split_images(emoji)[0]

    def paint(kind: str) -> Any:
        return lambda images: add_marks(images.repeat(1 + 100 // len(images), 1, 1, 1), kind)[0]

    def blur(images: Tensor) -> Tensor:
        return avg_pool2d(images, 5, 1, 2, count_include_pad=False)

    cases = {
        "faces, marked": ("faces", face_images, 500, paint("random color")),
        "faces, blurred": ("faces", face_images, 500, blur),
        "emoji, marked": ("emoji", emoji_images, 500, paint("random color")),
        "tiles, marked": ("parts", tiles / "train", 600, paint("dark")),
        "digits, sevens": ("digit7", get_other_digits(7), 400, lambda _: sevens),
    }
    columns = {
        title: ablate_terms(get_model(name, data, steps, device), data, defects)
        for title, (name, data, steps, defects) in cases.items()
    }
    rows = [
        {"without": term} | {title: column[term] for title, column in columns.items()}
        for term in columns["faces, marked"]
    ]
    save_results("anomalies-ablation", rows, device)


if __name__ == "__main__":
    run_subcommand(
        measure_marks, measure_parts, measure_digits, measure_heartbeats, measure_ablation
    )
