"""The command for anomaly detection."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

import gon
from gon.cli.common import Device, Force, Inputs, Out, Run, print_lines
from gon.config import Reading
from gon.utils.errors import check_count
from gon.utils.files import TABLE_FILES
from gon.utils.messages import log_message

if TYPE_CHECKING:  # --help does not import torch
    from gon.applications.anomalies.detector import AnomalyResult
    from gon.data import SignalDataset

Normal = Annotated[
    tuple[str, ...],
    tyro.conf.arg(metavar="INPUT", help="Calibrate on normal inputs that training never saw."),
]


def anomalies(
    run: Run,
    inputs: Inputs = (),
    /,
    *,
    out: Out | None = None,
    false_alarms: float = 0.05,
    count: int = 16,
    masks: Path | None = None,
    normal: Normal = (),
    force: Force = False,
    device: Device = "auto",
    reading: Reading = Reading(),
) -> None:
    """Pass or fail each input, highest score first. A directory with good/ beside others is graded.

    Args:
        out: A table (.csv or .tsv), heat maps of the highest (.png), or a new directory for all.
        false_alarms: The fraction of normal inputs that may fail.
        count: The number of heat maps in a .png.
        masks: A directory of the defects' masks. Default: any ground_truth/ beside the input.
    """
    from gon.applications.anomalies.metrics import evaluate_test_set

    check_count("count", count)
    model = gon.load(run, device)
    is_calibrated = bool(normal or model.detector or model.run_directory)
    suffixes = [".png", *TABLE_FILES, ""] if is_calibrated else [".png"]
    input_paths = [*inputs, *normal, masks]
    path = out and gon.outputs.guard.check_output_path(out, suffixes, run, input_paths, force)
    signals = gon.jobs.read_inputs(model, run, inputs, reading, allow_outliers=True)
    if not is_calibrated:
        log_message(
            "The model is not calibrated, so it ranks by error. For verdicts, pass --normal"
        )
        ranking, image = gon.jobs.anomalies(model, signals, count)
        if path:
            gon.outputs.writing.save_preview(path, image)
        return print_lines(*(f"{error:<10.5g} {name!r}" for name, error in ranking))
    if normal:
        gon.calibrate(model, model.read(normal, reading))
    result = model.get_detector().detect(model, signals, false_alarms)
    maps = (values for _, values in model.get_detector().iter_inputs(model, signals))
    metrics = evaluate_test_set(signals, result, maps, masks)
    if path:
        _save_result(path, model, signals, result, count)
    lines = [
        f"{result.scores[row]:<8.2f} {result.format_verdict(row):<20} {result.names[row]!r}"
        for row in result.scores.argsort(descending=True, stable=True).tolist()
    ]
    print_lines(*lines, result.format_summary())
    if metrics:
        print_lines(", ".join(f"{name} {value:.3f}" for name, value in metrics.items()))


def _save_result(
    out: Path, model: "gon.GON", signals: "SignalDataset", result: "AnomalyResult", count: int
) -> None:
    from gon.applications.anomalies.heat_maps import draw_highest, iter_panels
    from gon.data.tables import escape_formula

    writing, arguments = gon.outputs.writing, (model, model.get_detector(), signals, result)
    if out.suffix.lower() in TABLE_FILES:
        cells = zip(result.names, result.scores.tolist(), result.unusual.tolist())
        rows = ([escape_formula(name), f"{score:.9g}", str(flag)] for name, score, flag in cells)
        gon.outputs.tables.save_table(out, ["name", "score", "unusual"], rows)
    elif out.suffix:
        writing.save_preview(out, draw_highest(*arguments, count))
    else:
        for row, panel in enumerate(iter_panels(*arguments, [*range(len(signals))], True)):
            stem = writing.format_numbered_stem(row, result.names[row])
            writing.save_preview(out / f"{stem}.png", panel)
