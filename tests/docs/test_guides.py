"""The hand-written pages: their links and their code."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import gon
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def get_anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def get_local_links(page):
    """Each link's target file, and its anchor or ""."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def get_python_blocks(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in get_local_links(page)
        if not target.exists() or (anchor and anchor not in get_anchors(target))
    ]
    assert not broken


def test_every_page_is_in_the_readme_and_every_image_is_used():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in get_local_links(PAGES[0])}
    targets = {target for page in PAGES for target, _ in get_local_links(page)}
    assert set(ROOT.glob("docs/pictures/*")) <= targets


def test_named_source_files_exist():
    pattern = r"`((?:gon|eval|tests|examples)/[\w/]+\.(?:py|json))`"
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    paths = {path for page in pages for path in re.findall(pattern, read_prose(page))}
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_tutorial_runs(monkeypatch):
    for family in gon.Decoder, gon.Loss:
        monkeypatch.setattr(family, "registry", dict(family.registry))
    blocks, namespace = get_python_blocks("docs/tutorial.md"), {"__name__": "tutorial"}
    for block in blocks:
        steps = "steps=100" if '"perceptron", width' in block else "steps=3"
        exec(re.sub(r"steps=\d{3,}", f"{steps}, prior='gaussian'", block), namespace)
    assert gon.evaluate(gon.load("runs/mine"), "mnist-sample", ssim=False)["sse"] < 25
    assert gon.load("runs/smooth").config.loss == "smooth-l1"

    del gon.Decoder.registry["perceptron"]
    script = [block for block in blocks if "class Perceptron" in block or "__main__" in block]
    Path("perceptron.py").write_text("\n\n".join(script))
    command = re.search(r"`python (perceptron\.py .*?)`", read_prose(ROOT / "docs/tutorial.md"))[1]
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path("perceptron.py", run_name="__main__")
    assert Path("samples.png").exists()


def test_readme_code_runs(digits_run):
    Path("runs").mkdir()
    Path("runs/digits").symlink_to(digits_run)
    namespace = {}
    exec("".join(get_python_blocks("README.md")), namespace)
    assert namespace["z"].shape == (8, 32) and namespace["large"].shape == (8, 1, 112, 112)
