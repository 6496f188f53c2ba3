"""Metrics for a test set that is laid out like MVTec AD's: good/, other labels, and masks."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from gon.applications.anomalies.detector import AnomalyResult
from gon.data import Frame, SignalDataset, read
from gon.data.directories import list_image_files
from gon.data.masks import match_masks
from gon.utils.errors import GonError, format_items, format_shape

BIN_COUNT = 4096


def evaluate_test_set(
    signals: SignalDataset, result: AnomalyResult, maps: Iterable[Tensor], masks: Path | None
) -> dict[str, float]:
    """Empty unless some inputs are under good/. `masks` defaults to a complete ground_truth/."""
    is_defective = np.array([name.split("/")[0].lower() != "good" for name in signals.label_names])
    if signals.labels is None or len(set(is_defective := is_defective[signals.labels])) < 2:
        if masks:
            raise GonError("--masks needs an input directory that has good/ beside other labels")
        return {}
    from sklearn.metrics import roc_auc_score  # slow to import

    auroc, unusual = roc_auc_score(is_defective, result.scores.cpu()), result.unusual.cpu().numpy()
    caught, false_alarms = unusual[is_defective].mean(), unusual[~is_defective].mean()
    metrics = {"AUROC": auroc, "caught": caught, "false alarms": false_alarms}
    directory = masks or Path(signals.source).absolute().parent / "ground_truth"
    files = list_image_files(directory) if directory.is_dir() else []
    matches = match_masks(signals.names, [file.relative_to(directory).as_posix() for file in files])
    paths = {row: files[i] for row, i in enumerate(matches) if i is not None and is_defective[row]}
    if unmatched := [
        signals.names[row] for row in np.flatnonzero(is_defective) if row not in paths
    ]:
        if masks:
            raise GonError(f"--masks {masks} has no mask for {format_items(unmatched)}")
        return metrics
    counts = np.zeros(2 * BIN_COUNT)  # histograms outside and inside the masks bound the memory
    for row, values in enumerate(maps):
        bins = ((BIN_COUNT - 1) * (1 - 1 / (1 + values[0].nan_to_num()))).long().cpu()
        if path := paths.get(row):
            mask = read(path, frame=Frame(own_size=True)).take([0])[0].amax(0)
            if mask.shape != bins.shape:
                raise GonError(f"{path} is {format_shape(mask.shape)}, unlike its input")
            bins += BIN_COUNT * (mask > mask.max() / 2)
        counts += bins.flatten().bincount(minlength=len(counts)).numpy()
    if not counts[BIN_COUNT:].any():
        raise GonError("the masks are all black; a mask must be white at the defect")
    auroc = roc_auc_score(*np.divmod(np.arange(len(counts)), BIN_COUNT), sample_weight=counts)
    return metrics | {"map AUROC": auroc}
