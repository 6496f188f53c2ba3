"""Commands that generate new signals."""

from typing import Annotated, Any, Literal

from tyro.conf import arg

import gon
from gon.cli.common import Count, Data, Device, RenderArgs, Run, Seed
from gon.utils.files import TABLE_FILES


def sample(
    args: RenderArgs,
    count: int = 64,
    seed: Seed = None,
    label: Annotated[str | None, arg(help="Sample only this label.")] = None,
    temperature: Annotated[float, arg(help="Below 1, samples are less varied.")] = 1.0,
) -> None:
    """Generate samples from the prior."""
    model, out = args.load()
    args.check_count(out, model, count, model.config.size)
    options: Any = {"label": label, "temperature": temperature, "size": args.size}
    has_labels = model.config.conventions.label_column and model.get_prior().label_names
    if has_labels and out.suffix.lower() in TABLE_FILES:
        samples = gon.jobs.sample_labeled(model, count, seed, **options)
        args.save(out, model, [samples.values], inputs=samples)
    else:
        args.save(out, model, [model.sample(count, seed, **options)])


def interpolate(
    args: RenderArgs,
    data: Data,
    steps: Annotated[int | None, arg(help="Frames in a segment, both ends included.")] = None,
    method: Literal["morph", "spherical", "linear"] = "morph",
    loop: Annotated[bool, arg(help="Return to the first input.")] = False,
    corners: Annotated[bool, arg(help="Render a grid between four inputs.")] = False,
    count: Count = None,
) -> None:
    """Render a path through the inputs, or through 4 held-out examples or samples (8 in a loop).

    A morph passes through likely latents. The other methods are cross-fades.
    """
    model, out = args.load(data.inputs)
    count = (8 if loop else 4) if count is None and len(data.inputs) < 2 else count
    steps = (16 if out.suffix.lower() == ".gif" else 8) if steps is None else steps
    keyframes, input_size = gon.jobs.encode_keyframes(model, args.run, count, *data)
    frame_count = steps**2 if corners else (len(keyframes) - 1 + loop) * (steps - 1) + (not loop)
    size = args.check_count(out, model, frame_count, input_size)
    segment: Any = model.interpolate if method == "morph" else method
    if corners:
        latents = gon.interpolation.corners(keyframes, steps, segment)
    else:
        latents = gon.interpolation.path(keyframes, steps, segment, loop)
    frames = model.render_resized(latents, input_size, size)
    args.save(out, model, [frames], columns=steps if corners else max(steps, 25))


def vary(
    args: RenderArgs,
    data: Data,
    count: int = 16,
    strength: Annotated[float, arg(help="From 0 (the input) to 1 (new samples).")] = 0.4,
    relabel: Annotated[tuple[str, str] | None, arg(metavar="FROM TO")] = None,
    seed: Seed = None,
) -> None:
    """Render variations of the first input, or move it between two labels with --relabel."""
    model, out = args.load(data.inputs)
    size = args.check_count(out, model, count, model.config.size)
    (latent,), _ = gon.jobs.encode_keyframes(model, args.run, 1, *data, size=model.config.size)
    if relabel:
        latents = gon.interpolation.relabel(model, latent, *relabel, count)
    else:
        latents = gon.interpolation.variations(model, latent, count, strength, seed)
    args.save(out, model, [model.render(latents, size)], columns=count if relabel else None)


def explore(run: Run, port: int = 0, browser: bool = True, device: Device = "auto") -> None:
    """Serve a local page for morphing, sampling and sketching. Port 0 selects a free port."""
    gon.explore.serve(run, port, device, browser)
