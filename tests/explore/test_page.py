"""The page in a real browser: Chromium or Chrome, which must be on the path."""

import base64
import contextlib
import http.client
import io
import socket
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torch.testing import assert_close

import gon
from eval.explore import find_browser, launch_browser, serve_explorer
from gon.explore.page import ERASED_COLOR, MAX_UPLOAD_BYTES, Explorer
from gon.outputs.previews import make_image_grid
from tests.helpers import TIMEOUT_SECONDS, make_gaussian_images, save_image

UI_TIMEOUT_SECONDS = 60
LABELS = [f"label{index}" for index in range(3)]
expect.set_options(timeout=1000 * UI_TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def color_run(tmp_path_factory):
    """A labeled model of non-square RGB images. Its last label is rare."""
    torch.manual_seed(0)
    images = (255 * torch.cat([make_gaussian_images(400, 12, 20) for _ in range(3)], 1)).byte()
    dataset = [(image, LABELS[index % 2]) for index, image in enumerate(images)]
    rare_index = gon.data.read(images).get_permutation()[35]  # held out, but not among the first
    dataset[rare_index] = images[rare_index], LABELS[2]
    dataset[0] = images[0], LABELS[2]
    directory = tmp_path_factory.mktemp("explore") / "run"
    gon.train(dataset, directory, steps=5, width=16, depth=2, latent_dim=12, prior="gaussian")
    return directory


@pytest.fixture(scope="module")
def explorer(color_run):
    return Explorer(gon.load(color_run), color_run)


@pytest.fixture(scope="module")
def address(color_run):
    with serve_explorer(color_run) as server_address:
        yield server_address


@pytest.fixture(scope="module")
def browser():
    if not find_browser():
        pytest.skip("needs Chromium or Chrome")
    with launch_browser() as instance:
        yield instance


@contextlib.contextmanager
def open_page(browser, address, width=1200):
    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        hosts, errors = set(), []
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        yield page
        assert hosts - {None} == {"127.0.0.1"} and not errors


@pytest.fixture
def page(browser, address):
    with open_page(browser, address) as instance:
        yield instance


def get_pixels(page, caption):
    source = page.get_by_label(caption, exact=True).locator("img").get_attribute("src") or ""
    return source and np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))


def wait_until(condition):
    deadline = time.monotonic() + UI_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def expect_signals(page, caption, signals, model, columns=None):
    expected = np.asarray(make_image_grid(signals, model.config, columns), int)

    def is_shown():
        actual = get_pixels(page, caption)
        return np.shape(actual) == expected.shape and abs(actual - expected).max() <= 2

    wait_until(is_shown)


def set_slider(page, title, fraction):
    box = page.get_by_role("slider", name=title).bounding_box()
    page.mouse.click(box["x"] + 1 + fraction * (box["width"] - 2), box["y"] + box["height"] / 2)


def select_example(page, explorer, index):
    page.get_by_label(f"Example {explorer.names[index]}", exact=True).click()


def download(page, name):
    with page.expect_download() as event:
        page.get_by_role("button", name=f"Save {name}").click()
    event.value.save_as(name)
    return name


def upload(page, name):
    with page.expect_file_chooser() as event:
        page.get_by_role("button", name="Upload B").click()
    event.value.set_files(name)


def request(address, method="GET", headers=None):
    url = urlsplit(address)
    with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=TIMEOUT_SECONDS)) as c:
        c.request(method, f"{url.path}?{url.query}", headers=headers or {})
        return c.getresponse()


def test_screens_show_and_save_library_results(page, explorer):
    model, latents = explorer.model, explorer.model.encode(explorer.examples)
    select_example(page, explorer, 4)
    frames = model.render(model.interpolate(latents[4], latents[1], 65))
    expect_signals(page, "Between A and B", frames[[32]], model)
    set_slider(page, "From A to B", 1)
    expect_signals(page, "Between A and B", frames[[64]], model)
    assert Image.open(download(page, "morph.gif")).n_frames > 10
    assert_close(np.load(download(page, "morph.npy")), frames.numpy(), atol=0.01, rtol=0)

    page.get_by_role("tab", name="Directions").click()
    set_slider(page, "Direction 2", 0)
    moved = model.render(latents[[4]] - 3 * gon.interpolation.directions(model)[1])
    expect_signals(page, "A, moved in standard deviations", moved, model)

    page.get_by_role("tab", name="Sample").click()
    page.get_by_label("Label", exact=True).click()
    page.get_by_role("option", name=LABELS[1]).click()
    page.get_by_label("Seed").fill("5")
    set_slider(page, "Temperature", 1)
    samples = model.sample(24, 5, label=LABELS[1], temperature=1.5)
    expect_signals(page, "Samples", samples, model, 8)
    assert_close(np.load(download(page, "samples.npy")), samples.numpy())

    page.reload()
    expect_signals(page, "Samples", samples, model, 8)
    expect_signals(page, "A", explorer.examples[[4]], model)
    expect(page.get_by_text("1.5", exact=True)).to_be_visible()  # the slider's value


def test_sketch_strokes_undo_and_save(page, explorer):
    model, expected = explorer.model, explorer.examples[:1].clone()
    page.get_by_role("tab", name="Sketch").click()
    expect_signals(page, "Reconstructed", model.reconstruct(expected), model)
    set_slider(page, "Brush", 0)
    box = page.get_by_label("A, to draw on").bounding_box()

    def move_to(row, column):
        x, y = (column + 0.5) / 20 * box["width"], (row + 0.5) / 12 * box["height"]
        page.mouse.move(box["x"] + x, box["y"] + y)

    move_to(2, 0)
    page.mouse.down()
    for position in (2, 3), (-1, 3), (-1, 17), (9, 17):  # leaves the canvas, and enters again
        move_to(*position)
    page.mouse.up()
    expected[..., 2, :4] = expected[..., 9, 17] = 1
    expect_signals(page, "A, to draw on", expected, model)

    page.get_by_role("button", name="Erase").click()
    move_to(6, 10)
    page.mouse.down()
    page.mouse.up()
    erased = expected.clone()
    erased[..., 6, 10] = torch.nan
    expect_signals(page, "Filled where erased", model.inpaint(erased, ~erased.isnan()), model)
    pixels = get_pixels(page, "A, to draw on")
    erased_pixel = pixels[len(pixels) * 13 // 24, pixels.shape[1] * 21 // 40]
    assert (*erased_pixel,) == Image.new("RGB", (1, 1), ERASED_COLOR).getpixel((0, 0))

    page.get_by_role("button", name="Undo").click()
    expect_signals(page, "A, to draw on", expected, model)
    assert_close(gon.data.read(download(page, "sketch.png")).take(), expected)
    page.get_by_role("button", name="Start again").click()
    expect_signals(page, "A, to draw on", explorer.examples[:1], model)


def test_map_and_gallery_mark_selection_in_narrow_window(browser, address, explorer):
    assert {*explorer.labels[:3]} == {0, 1, 2}  # the gallery starts with every label
    with open_page(browser, address, width=800) as page:
        thumbnails = page.get_by_role("button", name="Example")
        thumbnails.nth(3).focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.get_by_role("tab", name="Map").click()
        latent_map = page.get_by_label("Map", exact=True)
        for slot, index in ("A", 4), ("B", 1):
            expect(thumbnails.nth(index)).to_have_text(slot)
            x = latent_map.get_by_text(slot).get_attribute("x")
            assert float(x) == pytest.approx(float(explorer.map_points[index, 0]), abs=1)
        box = latent_map.bounding_box()
        assert box["width"] > 300 and box["x"] + box["width"] <= 800

        points = explorer.map_points
        isolated_index = int(torch.cdist(points, points).sort().values[:, 1].argmax())
        box = latent_map.locator("circle").nth(isolated_index).bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect_signals(page, "A", explorer.examples[[isolated_index]], explorer.model)


def test_upload_is_used_or_explained(page, explorer):
    images = explorer.examples[5:8]
    Path("<b>notes.png").write_text("text")
    Path("notes.txt").write_text("text")
    np.save("many.npy", images.numpy())
    np.save("units.npy", 255 * images[:1].numpy())
    np.save("gaps.npy", torch.nan * images[:1].numpy())
    for name, message in {
        "<b>notes.png": "not a readable image",
        "notes.txt": "not an image",
        "many.npy": "holds 3 examples",
        "units.npy": "units",
        "gaps.npy": "NaN",
    }.items():
        upload(page, name)
        alert = page.get_by_role("alert").filter(has_text=name)
        expect(alert).to_contain_text(message)
        expect(alert).not_to_contain_text("--")
    save_image("image.png", (255 * images[0]).round().byte().permute(1, 2, 0).numpy())
    upload(page, "image.png")
    expect_signals(page, "B", images[:1], explorer.model)
    page.reload()
    expect_signals(page, "B", images[:1], explorer.model)


def test_grayscale_model_file_shows_samples_and_notes(browser):
    model = gon.GON((1, 8, 8), latent_dim=4, width=8)
    gon.fit_prior(model, make_gaussian_images(40, 8, 8), "gaussian")
    gon.save(model, "gray.safetensors")
    save_image("red.png", np.full((8, 8, 3), (200, 0, 0), np.uint8))
    with serve_explorer("gray.safetensors") as address, open_page(browser, address) as page:
        expect_signals(page, "A", model.sample(1, 0), model)
        upload(page, "red.png")
        expect(page.get_by_role("alert")).to_contain_text("ignores the color of red.png")
        page.get_by_role("tab", name="Sketch").click()
        expect_signals(page, "A, to draw on", model.sample(1, 0).expand(1, 3, 8, 8), model)
        page.get_by_label("A, to draw on").click()
        wait_until(lambda: get_pixels(page, "A, to draw on").max() == 255)


def test_1d_model_opens_in_blocking_browser_with_single_use_token(browser, monkeypatch):
    model = gon.GON((1, 32), latent_dim=4, width=8)
    gon.fit_prior(model, make_gaussian_images(40, 32), "gaussian")
    gon.save(model, "curves.safetensors")
    # Like a text browser, it blocks `webbrowser.open`: here until the server closes its output.
    Path("browser.py").write_text(
        "import pathlib, select, sys\n"
        "pathlib.Path('url.txt').write_text(sys.argv[1] + '\\n')\n"
        "poller = select.poll(); poller.register(1, 0); poller.poll()"
    )
    monkeypatch.setenv("BROWSER", f"{sys.executable} browser.py %s")
    with serve_explorer("curves.safetensors", open_browser=True) as address:
        wait_until(lambda: Path("url.txt").exists() and Path("url.txt").stat().st_size)
        with open_page(browser, launch_address := Path("url.txt").read_text().strip()) as page:
            expect(page.get_by_role("tab")).to_have_text(["Morph", "Sample", "Directions", "Map"])
            expect_signals(page, "A", model.sample(1, 0), model)
            assert page.url == address
        assert request(launch_address).status == 403


def test_server_checks_token_host_and_upload_size(address):
    root = address.partition("?")[0]
    assert request(address).status == 200
    for url in root, f"{root}?token=wrong", f"{root}?token=%C3%A9", f"{root}other":
        assert request(url).status == 403
    assert request(address, headers={"Host": "localhost"}).status == 200
    assert request(address, headers={"Host": "elsewhere.invalid"}).status == 400
    headers = {"Content-Length": 2 * MAX_UPLOAD_BYTES}
    assert request(f"{root}_nicegui/client/0/upload/0", "POST", headers).status == 413


def test_port_in_use_is_reported(color_run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(gon.GonError, match=rf"--port\) {port}"):
            gon.explore.serve(color_run, port, "cpu", browser=False)


def test_gpu_matches_cpu(gpu, color_run, explorer):
    gpu_explorer = Explorer(gon.load(color_run, "cuda"), color_run)
    actual = gpu_explorer.reconstruct(gpu_explorer.examples).cpu()
    assert_close(actual, explorer.reconstruct(explorer.examples), atol=0.01, rtol=0)
    assert_close(gpu_explorer.directions.abs().cpu(), explorer.directions.abs(), atol=0.05, rtol=0)
    assert gpu_explorer.map_points.shape == (len(actual), 2)
