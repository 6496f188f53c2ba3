"""Commands that encode inputs, or decode stored latents."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from tyro.conf import Positional, arg, configure

import gon
from gon.cli.common import Args, Count, Data, Out, Refine, RenderArgs, SignalOut, print_lines
from gon.utils.errors import GonError, check_count, prefix_errors
from gon.utils.files import TABLE_FILES, open_atomic, translate_read_errors

PREVIEW_COUNT = 32
Mask = Annotated[Path | None, arg(help="White or 1 where observed: a file, or a directory.")]


@configure(arg(name=""))
class File(NamedTuple):  # a group, since tyro would put a plain positional argument before RUN
    path: Annotated[Positional[Path], arg(metavar="FILE")]


def reconstruct(args: RenderArgs, data: Data, count: Count = None, refine: Refine = 0) -> None:
    """Reconstruct the inputs or the held-out examples. A .png shows up to 32 beside them."""
    (model, out), writing = args.load(data.inputs), gon.outputs.writing
    if count is None and out.suffix.lower() in (".png", ".gif") and len(data.inputs) < 2:
        count = PREVIEW_COUNT
    check_count("count", 1 if count is None else count)
    signals = gon.jobs.read_inputs(model, args.run, *data).subset(slice(count))
    if out.suffix.lower() == ".png":
        writing.save_preview(out, gon.jobs.render_comparison(model, signals, args.size, refine))
        return print_lines(out)
    writing.check_capacity(out, model, len(signals), signals.get_output_sizes(args.size))
    args.save(out, model, model.iter_reconstructions(signals, args.size, refine), inputs=signals)


def encode(args: Args, data: Data, out: Out, refine: Refine = 0) -> None:
    """Write each input's latent, name, error and label to an .npz, .csv or .tsv file."""
    path = args.check_output(out, data.inputs, [".npz", *TABLE_FILES])
    model = gon.load(args.run, args.device)
    signals = gon.jobs.read_inputs(model, args.run, *data, split="all")
    arrays = gon.jobs.encode_set(model, signals, refine)
    model.archive_if_replaceable()
    gon.outputs.writing.save_encoded(path, arrays, model)
    print_lines(path)


def decode(args: RenderArgs, file: File) -> None:
    """Decode what `gon encode` wrote, or the array `latents` of any .npz file."""
    out, stored = args.check_output(args.out, file), gon.storage.latents.LatentFile(file.path)
    model = gon.jobs.find_model(args.run, args.device, stored.matches)
    chunks, input_sizes = stored.get_chunks(model)
    sizes = [gon.data.resolve_size(args.size, input_size) for input_size in input_sizes]
    gon.outputs.writing.check_capacity(out, model, len(stored.latents), sizes)
    args.save(out, model, map(model.render_resized, chunks, input_sizes, sizes))


def inpaint(args: Args, data: Data, out: SignalOut, mask: Mask = None, refine: Refine = 10) -> None:
    """Fill in the values that are NaN or masked, at the input's own size."""
    from gon.applications import inpainting

    path, writing = args.check_output(out, [*data.inputs, mask]), gon.outputs.writing
    model = gon.load(args.run, args.device)
    reading = replace(data.reading, gaps=True)
    signals = gon.jobs.read_inputs(model, args.run, data.inputs, reading, mask=mask, stretch=True)
    if mask is None and not signals.has_gaps():
        raise GonError(f"{signals.source} has no gaps; pass --mask")
    writing.check_capacity(path, model, len(signals), signals.sizes)
    batches = inpainting.iter_filled(model, signals, refine)
    writing.save_signals(path, batches, model.config, inputs=signals, exact=len(signals) == 1)
    print_lines(path)


def compress(args: Args, data: Data, out: Out) -> None:
    """Compress the inputs to a .gon file, with a model that was trained with --quality."""
    if not data.inputs:
        raise GonError("pass the INPUT to compress")
    path, model = args.check_output(out, data.inputs, [".gon"]), gon.load(args.run, args.device)
    content, figures = gon.codec.compress_dataset(model, *data)
    model.archive_if_replaceable()
    with open_atomic(path) as file:
        file.write(content)
    summary = "{0}: {signals:,} signals in {bytes:,} bytes ({bpp:.3f} bpp, ratio {ratio:.1f})"
    errors = "Decompression will give a PSNR of {psnr:.2f} dB and an RMSE of {rmse:.4g}"
    print_lines(summary.format(path, **figures), errors.format(**figures))


def decompress(args: Args, file: File, out: Out) -> None:
    """Restore what `gon compress` wrote, to a new directory or an .npy file."""
    path, source = args.check_output(out, file, ["", ".npy"]), file.path.expanduser()
    with translate_read_errors(source, "a compressed file"):
        content = source.read_bytes()
    model = gon.jobs.find_model(args.run, args.device, lambda m: gon.codec.is_model_of(m, content))
    with prefix_errors(source):
        gon.codec.decompress_to(model, content, path)
    print_lines(path)
