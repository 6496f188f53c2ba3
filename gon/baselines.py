"""What a GON must beat: the mean example, and PCA with as many dimensions as its latent."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gon.config import ModelConfig
from gon.data import SignalDataset
from gon.data.framing import pad_replicate, undo_framing
from gon.data.gaps import fill_smoothly
from gon.data.scaling import Scaling
from gon.evaluation.metrics import compute_scores
from gon.latents import Layout
from gon.utils.coordinates import resample
from gon.utils.messages import format_table
from gon.utils.pca import PCA, compute_pca

MAX_DENSE_VALUES, MAX_EXAMPLES = 4096, 60_000
# Above MAX_DENSE_VALUES per example, the work grows with the square of the example count.
MAX_WIDE_EXAMPLES, MAX_WIDE_VALUES, MAX_AXIS_VALUES = 2048, 2**26, 2**25
TITLES = {"pca": "PCA", "mean": "mean"}
MAX_LISTED = 12  # channels or columns


def fit_pca(signals: SignalDataset, components: int, config: ModelConfig | None = None) -> PCA:
    """Fit PCA to as many examples as is affordable, normalized as for the model of `config`."""
    value_count = math.prod(signals.shape)
    max_count = min(MAX_WIDE_EXAMPLES, MAX_WIDE_VALUES // value_count)
    subset = signals.subsample(
        MAX_EXAMPLES if value_count <= MAX_DENSE_VALUES else max(2, max_count)
    )
    scaling, rows = (
        Scaling(config or ModelConfig(signals.shape)),
        torch.empty(len(subset), *subset.shape),
    )
    for index, batch in zip(subset.iter_slices(), subset.iter_batches("Fitting PCA")):
        batch = batch if scaling.bounded else batch.clamp(scaling.low, scaling.high)
        rows[index] = _preprocess(batch, scaling)
    if config and config.native:  # per cell, so that it applies at any size
        layout = Layout.from_config(config)
        return compute_pca(layout.to_cells(rows).flatten(2).flatten(0, 1), layout.cell_dim)
    return compute_pca(rows.flatten(1), min(components, MAX_AXIS_VALUES // value_count))


def iter_pca_reconstructions(
    pca: PCA, signals: SignalDataset, config: ModelConfig
) -> Iterator[Tensor]:
    scaling = Scaling(config)
    for batch in map(signals.subset, signals.iter_slices()):
        if config.native:
            layout = Layout.from_config(config).for_size(size := batch.shape[1:])
            cells = layout.to_cells(pad_replicate(_preprocess(batch.take(), scaling), layout.size))
            result = layout.from_cells(pca.reconstruct(cells.flatten(0, 1)))[
                :, :, *map(slice, size)
            ]
        else:
            result = pca.reconstruct(_preprocess(batch.resize(config.size).take(), scaling))
        result = result if scaling.is_uniform else scaling.denormalize(result)
        yield undo_framing(partial(resample, result), batch.shape[1:], config.size, batch.framing)


def score_baselines(
    pca: PCA, signals: SignalDataset, config: ModelConfig, ssim: bool = True
) -> dict[str, dict[str, Any]]:
    scores, cell_count = {}, math.prod(config.grid) if config.native else 1
    for name, basis in ("pca", pca), ("mean", pca._replace(axes=pca.axes[:0])):
        results = iter_pca_reconstructions(basis, signals, config)
        scores[name] = compute_scores(results, signals, config, ssim)
        scores[name]["latents"] = len(basis.axes) * cell_count
    return scores


def format_comparison(scores: dict[str, Any], config: ModelConfig) -> list[str]:
    """A table of a model's scores beside its `baselines`, and a warning if it is worse."""
    rows = {"GON": scores} | {TITLES[name]: row for name, row in scores["baselines"].items()}
    lines = format_table(rows, ["latents", "sse", "mse", "rmse", "psnr", "ssim", "elbo", "bpp"])
    if rmses := scores.get("rmse_of_each"):
        kind = "column" if Scaling(config).by_column else "channel"
        names = (kind == "column" and config.conventions.columns) or range(len(rmses))
        references = rows.get("mean", scores)["rmse_of_each"]
        worst = sorted(range(len(rmses)), key=lambda n: -rmses[n] / (references[n] or 1))
        listed = {
            f"{kind} {names[n]}": {title: row["rmse_of_each"][n] for title, row in rows.items()}
            for n in sorted(worst[:MAX_LISTED])
        }
        which = f"the {MAX_LISTED} worst" if len(rmses) > MAX_LISTED else "each"
        lines += ["", f"RMSE of {which}, in its own units:", *format_table(listed, rows)]
    # Relative to each range, so that the largest channel does not decide alone.
    error, pca, mean = (rows.get(title, {}).get("relative_mse") for title in ("GON", "PCA", "mean"))
    if mean is not None and error > 0.9 * mean:
        lines.append("This model is no better than the mean example. Check the data")
    elif pca is not None and error > 1.001 * pca:  # beyond rounding
        lines.append("This model is worse than PCA. Try a longer run, or other options")
    return lines


def _preprocess(batch: Tensor, scaling: Scaling) -> Tensor:
    batch = batch.cpu().float()
    batch = batch if scaling.is_uniform else scaling.normalize(batch)
    return fill_smoothly(batch, ~batch.isnan()) if batch.isnan().any() else batch
