"""Time the explorer's sliders in a real browser, and take its screenshot."""

import contextlib
import os
import select
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import tyro
from playwright.sync_api import Browser, sync_playwright

from eval.common import PICTURES, ROOT, save_results

START_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS = 300, 10
SLIDERS = {
    "Morph": ("From A to B", "Between A and B"),
    "Sample": ("Temperature", "Samples"),
    "Directions": ("Direction 1", "A, moved in standard deviations"),
}
# Resolves to the milliseconds from the next mousedown until the image has loaded.
TIMER_SCRIPT = """image => { window.latency = new Promise(resolve => document.addEventListener(
    "mousedown",
    event => image.addEventListener("load", () => resolve(performance.now() - event.timeStamp)),
    {once: true, capture: true},
)) }"""


def find_browser() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@contextlib.contextmanager
def serve_explorer(run: str | Path, open_browser: bool = False) -> Iterator[str]:
    """Yield the address of a `gon explore` subprocess. Its start and its stop have timeouts."""
    command = [sys.executable, "-m", "gon", "explore", str(run)]
    command += [] if open_browser else ["--no-browser"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not select.select([server.stdout], [], [], START_TIMEOUT_SECONDS)[0]:
                raise TimeoutError("gon explore printed no address")
            yield server.stdout.readline().strip()
        finally:
            server.terminate()  # not SIGINT, which a background job ignores
            try:
                server.wait(STOP_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()


@contextlib.contextmanager
def launch_browser() -> Iterator[Browser]:
    options = {"executable_path": find_browser(), "args": ["--disable-quic"]}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as browser:
        yield browser


def main(run: Path = Path("runs/demo"), move_count: int = 20) -> None:
    rows = []
    with serve_explorer(run) as address, launch_browser() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 880})
        page.goto(address)
        for tab, (title, caption) in SLIDERS.items():
            page.get_by_role("tab", name=tab).click()
            image = page.get_by_label(caption, exact=True).locator("img[src^=data]")
            image.wait_for()
            page.wait_for_timeout(1000)
            if tab == "Morph":
                page.screenshot(path=PICTURES / "explore.png")
            box, latencies = page.get_by_role("slider", name=title).bounding_box(), []
            for index in range(move_count):
                image.evaluate(TIMER_SCRIPT)
                fraction = 0.1 + 0.6 * (index % 2) + 0.2 * index / move_count
                page.mouse.click(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)
                latencies.append(page.evaluate("window.latency"))
                page.wait_for_timeout(100)
            median = statistics.median(latencies)
            rows.append({"slider": title, "median ms": median, "slowest": max(latencies)})
    save_results("explore", rows, "auto")


if __name__ == "__main__":
    tyro.cli(main)
