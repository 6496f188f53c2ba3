"""Commands that train, score or export a network."""

import dataclasses
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

import gon
from gon import config
from gon.cli.common import Args, Device, Inputs, Out, Refine, RenderArgs, Run, Size, print_lines
from gon.config import Reading
from gon.utils.files import SIGNAL_FILES
from gon.utils.messages import format_table


def make_flags(title: str, *types: type) -> Any:
    """A dataclass with a flag for each option of `types`. None selects the library's default."""
    fields: list[Any] = []
    for name, field in config.collect_options(*types).items():
        flag = arg(help=field.metadata["help"], help_behavior_hint="")
        fields.append((name, Annotated[field.type | None, flag], None))  # type: ignore[operator]
    return dataclasses.make_dataclass("Flags", fields, namespace={"__doc__": title})


RunFlags: Any = make_flags("The preset chooses every option that is omitted.", config.RunOptions)
ModelFlags: Any = make_flags("The architecture and the loss.", config.ModelConfig)
TrainingFlags: Any = make_flags("Optimization and the prior.", config.Schedule, config.Recipe)
ReadingFlags: Any = make_flags("How to read --data.", Reading)
FitFlags: Any = make_flags("The SIREN and its optimization.", config.FitOptions, config.Schedule)


def collect_train_flags(
    run: RunFlags,
    model: ModelFlags,
    training: TrainingFlags,
    reading: ReadingFlags,
    data: Annotated[str | None, arg(help_behavior_hint="")] = None,
    out: Annotated[Path | None, arg(help_behavior_hint="")] = None,
) -> dict[str, Any]:
    """Train a GON.

    Args:
        data: mnist-sample (the default), mnist, fashion-mnist, cifar10, cifar100, a directory of
            images, an .npy or .npz file, or a table.
        out: The run directory. Default: a new one in runs/.
    """
    return {"data": data, "out": out} | vars(run) | vars(model) | vars(training) | vars(reading)


def train(flags: Annotated[dict, arg(name="", constructor=collect_train_flags)]) -> None:
    """Train a GON."""
    gon.train(**flags)


def evaluate(
    run: Run,
    data: Inputs = (),
    refine: Refine = 0,
    samples: Annotated[int | None, arg(help="Also score this many samples, such as 10000.")] = None,
    training_data: Annotated[str | None, arg(help="Its new location, if it has moved.")] = None,
    json: Annotated[bool, arg(help="Print JSON.")] = False,
    device: Device = "auto",
    reading: Reading = Reading(),
) -> None:
    """Print the error on --data or the held-out examples, beside that of PCA and of the mean."""
    model = gon.load(run, device)
    signals = gon.jobs.read_inputs(model, run, data, reading)
    result = gon.jobs.compare(model, run, signals, refine)
    lines = [f"{result['examples']:,} examples from {result['data']}, scored at {result['size']}"]
    lines += gon.baselines.format_comparison(result, model.config)
    if samples is not None:
        result["samples"] = gon.jobs.score_samples(model, run, samples, signals, training_data)
        columns = ["frechet", "precision", "recall", "nearest", "label_agreement"]
        lines += ["", f"In the features of {result['samples']['features']}"]
        lines += format_table(result["samples"]["scores"], columns)
    print_lines(*dumps(result, indent=2).splitlines() if json else lines)


def prior(
    args: Args,
    kind: Annotated[str, arg(help="flow, mixture, gaussian or normal.")] = "flow",
    data: Inputs = (),
    out: Annotated[str | None, arg(help="A new .safetensors file. Default: in place.")] = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    reading: Reading = Reading(),
) -> None:
    """Fit another prior to --data or the training data. The decoder does not change.

    Only --force replaces a flow by one that trained for fewer steps.
    """
    path = args.check_output(out, data, [".safetensors"]) if out else None
    options = {"kind": kind, "steps": steps, "max_seconds": max_seconds, "seed": seed}
    gon.jobs.refit_prior(args.run, data, reading, path, args.force, args.device, **options)
    print_lines(path or gon.storage.get_model_path(args.run))


def export(run: Run, out: Out, size: Size = ()) -> None:
    """Write the encoder and the decoder as ONNX files, to a new directory."""
    path = gon.outputs.guard.check_output_path(out, [""], run)
    print_lines(*gon.export_onnx(gon.load(run), path, size))


def fit(
    signal: Annotated[Positional[Path], arg(metavar="INPUT")],
    fitting: FitFlags,
    out: Annotated[Path | None, arg(help="The run directory. Default: a new one in runs/.")] = None,
) -> None:
    """Fit one SIREN to one image, video or array, and print its errors."""
    target = gon.data.read_one(signal, fitting.layout, fitting.size)
    out = out or gon.storage.runs.choose_run_directory(signal.stem)
    errors = gon.fit_errors(gon.fit(target, out, **vars(fitting)), target.take()[0])
    print_lines(*format_table({fitting.supervise or "values": errors}, list(errors)))


def render(args: RenderArgs, derivatives: bool = False) -> None:
    """Render what `gon fit` saved at any size. --derivatives adds the gradient and Laplacian."""
    out = args.check_output(args.out, (), [".png"] if derivatives else SIGNAL_FILES)
    network = gon.load_siren(args.run, args.device)
    if not derivatives:
        return args.save(out, network, [network.render(args.size)[None]], exact=True)
    from gon.applications.fitting import render_derivative_panels

    gon.outputs.writing.save_preview(out, render_derivative_panels(network, args.size))
    print_lines(out)
