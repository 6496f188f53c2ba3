"""Write docs/api.md from the docstrings: `python -m docs.reference`."""

import dataclasses
import inspect
import operator
import re
import textwrap
from pathlib import Path
from typing import Any

import gon

PAGE = Path(__file__).with_name("api.md")
SECTION_TITLE = re.compile(r"^(Args|Options|Returns|Example):$", re.MULTILINE)
ENTRY_NAME = re.compile(r"^\**(\w+): ", re.MULTILINE)
SECTIONS = {
    "Training": "train fit_prior calibrate",
    "The model": "GON GON.encode GON.decode GON.render GON.reconstruct GON.sample GON.inpaint "
    "GON.interpolate GON.anomalies GON.compress GON.decompress GON.loss Prior.log_prob",
    "Display and evaluation": "show evaluate jobs.compare jobs.encode_set "
    "jobs.latent_map jobs.anomalies",
    "Paths between latents": "interpolate interpolation.path interpolation.corners "
    "interpolation.variations interpolation.relabel interpolation.directions",
    "Data and files": "data.read data.read_one load save export_onnx",
    "Building your own": "Decoder Decoder.defaults Loss origin_latent optimise",
    "SIRENs": "Siren Siren.derivatives coordinate_grid gradient divergence laplacian fit "
    "fit_errors load_siren",
}
INTRODUCTION = """\
# API reference

`python -m docs.reference` generates this page from the docstrings, which `help(gon.train)` shows
too. N counts examples, C channels and K a latent's dimensions; `*size` is one to three axes.
Invalid input raises `gon.GonError`, a `ValueError` that names its cause.

The examples assume a run of `gon train --out runs/digits`, and these lines:

```python
{}```
"""
SETUP = """\
import math

import gon
import torch

model = gon.load("runs/digits")
images = gon.data.read("mnist-sample:test").take(slice(8))
"""


def get_public_calls() -> dict[str, Any]:
    names = (name for section in SECTIONS.values() for name in section.split())
    return {f"gon.{name}": operator.attrgetter(name)(gon) for name in names}


def parse_sections(docstring: str | None) -> dict[str, str]:
    """The sections of a Google-style docstring by title. The description's title is ""."""
    description, *rest = SECTION_TITLE.split(inspect.cleandoc(docstring or ""))
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": description.strip()} | dict(zip(rest[::2], bodies))


def format_signature(name: str, call: Any) -> str:
    """The call's parameters with their defaults, and without annotations."""
    signature = inspect.signature(call)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    for default in (parameter.default for parameter in parameters):
        if inspect.isfunction(default):
            text = text.replace(repr(default), default.__name__)
        elif dataclasses.is_dataclass(default):
            text = text.replace(repr(default), f"{type(default).__name__}()")
    return textwrap.fill(name + text, 96, subsequent_indent="    ", break_on_hyphens=False)


def escape_markdown(text: str) -> str:
    """Join the lines of `text`, and escape asterisks that are outside code spans."""
    spans = " ".join(text.split()).split("`")
    spans[::2] = [span.replace("*", r"\*") for span in spans[::2]]
    return "`".join(spans)


def format_table(title: str, section: str) -> str:
    """A table of a section's `name: description` entries."""
    names, descriptions = (parts := ENTRY_NAME.split(section))[1::2], parts[2::2]
    cells = (escape_markdown(description).replace("|", r"\|") for description in descriptions)
    rows = (f"| `{name}` | {cell} |" for name, cell in zip(names, cells))
    return "\n".join([f"| {title} | Meaning |", "| --- | --- |", *rows])


def format_entry(name: str, call: Any) -> str:
    sections = parse_sections(call.__doc__)
    if inspect.isclass(call) and "__init__" in vars(call):
        constructor = parse_sections(call.__init__.__doc__)
        sections = constructor | sections | {"": f"{sections['']}\n\n{constructor['']}".strip()}
    paragraphs = [f"### `{name}`", f"```text\n{format_signature(name, call)}\n```"]
    for paragraph in sections[""].split("\n\n"):
        is_formula = paragraph.startswith("    ")
        paragraphs.append(paragraph if is_formula else escape_markdown(paragraph))
    for section, title in ("Args", "Argument"), ("Options", "Option"):
        if section in sections:
            paragraphs.append(format_table(title, sections[section]))
    if "Returns" in sections:
        paragraphs.append(f"Returns: {escape_markdown(sections['Returns'])}")
    if "Example" in sections:
        paragraphs.append(f"```pycon\n{sections['Example']}\n```")
    return "\n\n".join(paragraphs) + "\n"


def format_page() -> str:
    calls, parts = get_public_calls(), [INTRODUCTION.format(SETUP)]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        parts += [format_entry(f"gon.{name}", calls[f"gon.{name}"]) for name in names.split()]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(format_page(), encoding="utf-8")
