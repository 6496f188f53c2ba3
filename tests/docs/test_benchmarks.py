import json
from pathlib import Path

import pytest

from docs import benchmarks


@pytest.mark.parametrize("page", benchmarks.PAGES, ids=lambda page: page.name)
def test_page_is_current(page):
    text = page.read_text("utf-8")
    is_current = benchmarks.update_tables(text) == text
    assert benchmarks.BLOCK.search(text) and is_current, "run python -m docs.benchmarks"


def test_every_stored_result_is_on_the_page():
    pattern = ",".join(
        match[2] for match in benchmarks.BLOCK.finditer(benchmarks.PAGES[0].read_text("utf-8"))
    )
    for directory in benchmarks.RESULTS.iterdir():
        stored = benchmarks.load_results(directory, "**/*").keys() - {"gpu"}
        assert stored <= benchmarks.load_results(directory, pattern).keys()


def store_result(name, rows, commit="abc"):
    path = Path("results/cpu", f"{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"commit": commit, "seed": 0, "hardware": "CPU", "torch": "2"}
    path.write_text(json.dumps(metadata | {"rows": rows}))


def test_table_replaces_its_block_and_a_rerun_drops_the_caveat(monkeypatch):
    monkeypatch.setattr(benchmarks, "RESULTS", Path("results"))
    monkeypatch.setattr(benchmarks, "CAVEATS", {("a", "abc"): "Caveat."})
    page = "before\n<!-- results a -->\nstale\n<!-- end -->\nafter"
    store_result("a", [{"error": 0.5}])
    assert benchmarks.update_tables(page) == page.replace(
        "stale", "\n| error |\n| --- |\n| 0.5 |\n\n*CPU; torch 2; commit abc; seed 0. Caveat.*\n"
    )
    store_result("a", [{"error": 0.5}], commit="def")
    assert "Caveat" not in benchmarks.update_tables(page)


def test_equal_rates_interpolate_and_never_extrapolate():
    rows = [{"method": "GON", "bpp": 1.0, "PSNR": 30}, {"method": "GON", "bpp": 2.0, "PSNR": 40}]
    table = benchmarks.tabulate_equal_rates({"compression-cifar10": {"rows": rows}})
    assert table[0] == {"codec": "GON", "1.11 bpp": "31.1", "2.11 bpp": None, "source": "measured"}
