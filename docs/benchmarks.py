"""Fill the tables of docs/benchmarks.md and README.md from eval/results.

Run `python -m docs.benchmarks`. A table replaces the text between the comments
`<!-- results PATTERN [LAYOUT] -->` and `<!-- end -->`. PATTERN is a glob of result names, or
several with commas between, and LAYOUT is a key of `LAYOUTS`. Each hardware gets its own table.
"""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from eval.common import RESULTS, ROOT, Row, format_table

PAGES = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
BLOCK = re.compile(r"(<!-- results (\S+)(?: (\S+))? -->\n).*?(<!-- end -->)", re.DOTALL)
PUBLISHED_ERRORS, PUBLISHED_CURVES = (
    json.loads((ROOT / "eval" / f"published_{name}.json").read_text("utf-8"))
    for name in ("errors", "curves")
)
DATASET_TITLES = {
    "mnist-32": "MNIST, 32 (SSE)",
    "fashion-32": "Fashion-MNIST, 32 (SSE)",
    "cifar-256": "CIFAR-10, 256 (PSNR)",
    "cifar-512": "CIFAR-10, 512 (PSNR)",
    "cifar-1024": "CIFAR-10, 1,024 (PSNR)",
    "mnist32x32-256": "MNIST at 32x32, 256 (SSE)",
}
METHOD_TITLES = {"siren": "SIREN GON", "trunk": "Trunk", "autoencoder": "Autoencoder"}
VARIANT_TITLES = {
    "siren": "Default",
    "two-steps": "Two inner steps",
    "pointwise": "An anchor at every pixel",
    "paper": "The paper preset",
}
ALLOCATOR_CAVEAT = "The process kept freed memory, which the Python API does not do by default."
# For a pattern of result names and the commits that measured them. A rerun drops its caveat.
CAVEATS = {
    ("accuracy/cifar-256-siren-600s", "46990bb"): (
        "The 600 s CIFAR-10 run was compiled, and shifted 20% of each batch; the default is 35%."
    ),
    ("accuracy/*", "0e2c9d3"): ALLOCATOR_CAVEAT,
    ("speed-default", "e0acbd0"): ALLOCATOR_CAVEAT,
    ("speed-laplacian", "eb99d5c"): ALLOCATOR_CAVEAT,
    ("stability/*", "3d42aee"): "These runs trained the trunk, without trials.",
    ("upscaling", "e0acbd0"): "Small inputs were upsampled without back-projection.",
    ("explore", "af062ba"): "The model was a trunk.",
}

Results = dict[str, dict[str, Any]]
"""The contents of result files, by their names within one hardware's directory."""


def get_rows(results: Results) -> list[Row]:
    return [row for result in results.values() for row in result["rows"]]


def tabulate_errors(runs: list[Row], titles: dict[str, str], baseline: str) -> list[Row]:
    """A row for each dataset, and a column for each method and duration, then for `baseline`."""
    runs = [run for run in runs if run["method"] in titles]
    runs.sort(key=lambda run: (list(titles).index(run["method"]), run["seconds"]))
    table = {name: {"Dataset, latent": title} for name, title in DATASET_TITLES.items()}
    baselines = {}
    for run in runs:
        metric = "psnr" if run["row"].startswith("cifar") else "sse"
        table[run["row"]][f"{titles[run['method']]}, {run['seconds']:g} s"] = run[metric]
        if (key := f"{baseline}_{metric}") in run:
            baselines.setdefault(run["row"], run[key])
    columns = dict.fromkeys(f"{titles[run['method']]}, {run['seconds']:g} s" for run in runs)
    baseline_title = {"pca": "PCA", "refined": "Default with refine=10"}[baseline]
    return [
        {"Dataset, latent": None} | columns | row | {baseline_title: baselines.get(name)}
        for name, row in table.items()
    ]


def tabulate_reconstruction(results: Results) -> list[Row]:
    published = (PUBLISHED_ERRORS[name] for name in DATASET_TITLES)
    return [
        row | {"Best published neural field": entry.get("sse", entry.get("psnr"))}
        for row, entry in zip(tabulate_errors(get_rows(results), METHOD_TITLES, "pca"), published)
    ]


def tabulate_headline(results: Results) -> list[Row]:
    titles = DATASET_TITLES["mnist-32"], DATASET_TITLES["cifar-256"]
    return [row for row in tabulate_reconstruction(results) if row["Dataset, latent"] in titles]


def tabulate_variants(results: Results) -> list[Row]:
    return tabulate_errors(get_rows(results), VARIANT_TITLES, "refined")


def tabulate_sources(results: Results) -> list[Row]:
    return [
        {
            "Dataset, latent": DATASET_TITLES[name],
            "Published method": entry["method"],
            "Source": f"[{entry['source']}](https://github.com/{entry['source']})",
        }
        for name, entry in PUBLISHED_ERRORS.items()
    ]


def tabulate_calls(results: Results) -> list[Row]:
    """A row for each model and input count, and a column for each call."""
    table: dict[str, Row] = {}
    for row in get_rows(results):
        call, inputs = row["name"].split(", ", 1)
        columns = dict.fromkeys(["encode", "decode", "sample", "morph"])
        table.setdefault(inputs, {"inputs": inputs} | columns)[call] = row["value"]
        if call == "decode":
            table[inputs] |= {"decode: ratio": row["ratio"], "lower bound": row["lower bound"]}
    return list(table.values())


def tabulate_means(results: Results) -> list[Row]:
    """Each method's mean of every score over the held-out digits, and its lowest AUROC."""
    rows, table = get_rows(results), []
    for method in dict.fromkeys(row["method"] for row in rows):
        own_rows = [row for row in rows if row["method"] == method]
        columns = [name for name in own_rows[0] if name not in ("method", "held out")]
        means = {name: statistics.fmean(row[name] for row in own_rows) for name in columns}
        table.append({"method": method} | means)
        table[-1]["lowest AUROC"] = min(row["AUROC"] for row in own_rows)
    return table


def tabulate_codec(results: Results) -> list[Row]:
    """The rows of gon's own codec."""
    rows = (row for row in get_rows(results) if row["method"].startswith("GON"))
    return [{key: value for key, value in row.items() if key != "trained on"} for row in rows]


def tabulate_equal_rates(results: Results) -> list[Row]:
    """Each codec's PSNR at fixed rates, by linear interpolation between its points."""
    dataset = next(iter(results)).removeprefix("compression-")
    curves: dict[str, Any] = defaultdict(lambda: {"bpp": [], "psnr": []})
    for row in get_rows(results):
        curves[row["method"]]["bpp"].append(row["bpp"])
        curves[row["method"]]["psnr"].append(row["PSNR"])
    table, rates = [], {"cifar10": (1.11, 2.11), "kodak": (0.48, 0.65)}[dataset]
    for method, curve in (curves | PUBLISHED_CURVES[dataset]).items():
        psnrs = np.interp(rates, curve["bpp"], curve["psnr"], np.nan, np.nan)
        cells = {f"{r} bpp": None if np.isnan(p) else f"{p:.1f}" for r, p in zip(rates, psnrs)}
        if any(cells.values()):
            table.append({"codec": method} | cells | {"source": curve.get("source", "measured")})
    return table


LAYOUTS: dict[str | None, Callable[[Results], list[Row]]] = {
    None: get_rows,
    "calls": tabulate_calls,
    "codec": tabulate_codec,
    "equal-rates": tabulate_equal_rates,
    "headline": tabulate_headline,
    "means": tabulate_means,
    "reconstruction": tabulate_reconstruction,
    "sources": tabulate_sources,
    "variants": tabulate_variants,
}


def load_results(directory: Path, pattern: str) -> Results:
    return {
        path.relative_to(directory).with_suffix("").as_posix(): json.loads(path.read_text("utf-8"))
        for glob in pattern.split(",")
        for path in sorted(directory.glob(f"{glob}.json"))
    }


def describe_conditions(results: Results, is_brief: bool) -> str:
    """The hardware, versions and caveats. Files are named if they differ from the majority."""
    groups = defaultdict(list)
    for name, result in results.items():
        versions = f"; torch {result['torch']}; commit {result['commit']}; seed {result['seed']}"
        groups[result["hardware"] + ("" if is_brief else versions)].append(Path(name).name)
    majority, *others = sorted(groups, key=lambda conditions: -len(groups[conditions]))
    sentences = [f"{majority}."]
    sentences += [f"For {', '.join(groups[conditions])}: {conditions}." for conditions in others]
    sentences += dict.fromkeys(
        caveat
        for (pattern, commit), caveat in CAVEATS.items()
        for name, result in results.items()
        if fnmatch(name, pattern) and result["commit"] == commit and not is_brief
    )
    return f"*{' '.join(sentences)}*"


def render_tables(pattern: str, layout: str | None) -> str:
    paragraphs = []
    for directory in sorted(RESULTS.iterdir()):
        if results := load_results(directory, pattern):
            paragraphs.append(format_table(LAYOUTS[layout](results)))
            if layout == "sources":  # the same for all hardware
                break
            paragraphs.append(describe_conditions(results, is_brief=layout == "headline"))
    return "\n\n".join(paragraphs) or "No results are stored."


def update_tables(page: str) -> str:
    return BLOCK.sub(lambda m: f"{m[1]}\n{render_tables(m[2], m[3])}\n\n{m[4]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(update_tables(path.read_text("utf-8")), "utf-8")
