"""The page: two selected examples, A and B, beside a screen for each operation on them."""

import asyncio
import base64
import io
import itertools
import logging.handlers
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colors
from nicegui import app, events, ui
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

from gon import interpolation, jobs
from gon.api.model import GON
from gon.data import SignalDataset
from gon.outputs import previews, writing
from gon.storage.runs import HeldOut
from gon.utils.errors import GonError

MAX_EXAMPLES, MAX_EXAMPLE_VALUES, MAX_UPLOAD_BYTES = 1000, 2**24, 64 * 10**6
GALLERY_COUNT, FRAME_COUNT, SAMPLE_COUNT, DIRECTION_COUNT = 24, 65, 24, 8
MAP_LENGTH, MAP_MARGIN, CAPTION = 480, 24, "text-sm text-gray-600"
ERASED_COLOR, PALETTE = "hotpink", [*map(str, colors.TABLEAU_COLORS.values()), "#ccc"]
# The clauses of a message that name command-line flags, which the page lacks.
FLAG_ADVICE = re.compile(r"(; |, or )((?!; |, or ).)*--\w[^;]*| \(--[\w-]+\)")

_executor = ThreadPoolExecutor(1)  # serializes use of the model, off the event loop


class Explorer:
    """The model, and the examples that all tabs share: held-out ones, or else samples."""

    def __init__(self, model: GON, run: str | Path) -> None:
        model.get_prior()
        self.model, self.title = model, Path(run).resolve().name
        if HeldOut.get_path(run).exists():
            self.kind, signals = "held-out examples", jobs.read_inputs(model, run)
        else:
            self.kind, signals = "samples", SignalDataset(model.sample(48, seed=0).cpu(), "samples")
        labels = np.zeros(len(signals), int) if signals.labels is None else signals.labels
        counters = defaultdict[int, Any](itertools.count)  # to interleave the labels
        count = min(MAX_EXAMPLES, max(2, MAX_EXAMPLE_VALUES // math.prod(model.config.shape)))
        rows = np.argsort([next(counters[label]) for label in labels], stable=True)[:count]
        signals, self.labels = model.resolution.resize_for_prior(signals.subset(rows)), labels[rows]
        self.examples, self.names = signals.take(), signals.names
        self.label_names = signals.label_names
        gallery = self.examples[: max(GALLERY_COUNT, len(set(labels)))]
        self.thumbnails = [to_data_url(self.to_image(signal)) for signal in gallery.split(1)]

    @cached_property
    def directions(self) -> Tensor:
        return interpolation.directions(self.model, DIRECTION_COUNT)

    @cached_property
    def map_points(self) -> Tensor:
        points = jobs.latent_map(self.model, self.model.encode_batch(self.examples))
        return MAP_MARGIN + points * (MAP_LENGTH - 2 * MAP_MARGIN)

    def to_image(self, signals: Tensor) -> Image.Image:
        columns = len(signals) if len(signals) < SAMPLE_COUNT else 8 if signals.ndim == 4 else 4
        return previews.make_image_grid(signals, self.model.config, columns)

    def reconstruct(self, signals: Tensor) -> Tensor:
        return self.model.render(self.model.encode_batch(signals))


class View:
    """A captioned image. Refreshes that arrive while it renders are coalesced into one."""

    def __init__(self, caption: str, render: Callable, width: int, **options: Any) -> None:
        self.render, self.is_stale, self.is_busy = render, False, False
        with ui.column().classes("gap-1 max-w-full") as self.column:
            ui.label(caption).classes(CAPTION)
            self.image = ui.interactive_image(**options).classes("max-w-full ring ring-gray-300")
        self.image.style(f"width: {width}px; image-rendering: pixelated")
        self.image.props["aria-label"] = caption

    async def refresh(self) -> None:
        self.is_stale = True
        while self.is_stale and not self.is_busy:
            self.is_stale, self.is_busy = False, True
            try:
                if image := await run_in_worker(self.render):
                    self.width, self.image.source = image.width, to_data_url(image)
            finally:
                self.is_busy = False


class Page:
    """One browser tab. Its `state` survives a reload."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer, self.model, self.state = explorer, explorer.model, app.storage.tab
        for slot, index in ("A", 0), ("B", min(1, len(explorer.examples) - 1)):
            self.state.setdefault(slot, explorer.examples[[index]])
            self.state.setdefault(f"{slot} index", index)
        self.state.setdefault("history", [self.state["A"]])  # of the sketch, with NaN where erased
        builders = {"Morph": self.build_morph, "Sample": self.build_sample}
        builders["Directions"] = self.build_directions
        if len(self.model.config.size) == 2 and self.model.config.shape[0] in (1, 3):
            builders["Sketch"] = self.build_sketch
        builders["Map"] = self.build_map

        ui.label(explorer.title).classes("text-xl")
        with ui.row().classes("w-full gap-6"):
            with ui.column().classes("w-80"):
                self.build_selection()
            with ui.column().classes("flex-1 min-w-80"):
                with ui.tabs().props("no-caps dense").classes("max-w-full") as self.tabs:
                    tabs = [*map(ui.tab, builders)]
                self.screens = {}  # each one's refresh functions
                with ui.tab_panels(self.tabs, value="Morph", animated=False).classes("w-full"):
                    for tab, (title, build) in zip(tabs, builders.items()):
                        with ui.tab_panel(tab).classes("p-1"):
                            self.screens[title] = build()
        self.persist("screen", self.tabs)

    async def refresh(self) -> None:
        for index, badge in enumerate(self.badges):
            badge.text = self.get_slots(index)
            badge.visible = bool(badge.text)
        for refresh in *self.slot_refreshers, *self.screens[self.tabs.value]:
            await refresh()

    async def select(self, slot: str | None, index: int | None, signal: Any = None) -> None:
        slot = slot or self.target.value
        signal = signal if index is None else self.explorer.examples[[index]]
        self.state.update({slot: signal, f"{slot} index": index})
        if slot == "A":
            self.state["history"] = [signal]
        await self.refresh()

    def get_slots(self, index: int) -> str:
        return " ".join(slot for slot in "AB" if self.state[f"{slot} index"] == index)

    def persist(self, key: str, control: Any, refresh: Callable | None = None) -> Any:
        control.value = self.state.get(key, control.value)
        control.on_value_change(lambda event: self.state.update({key: event.value}))
        return control.on_value_change(refresh or self.refresh)

    def add_slider(self, title: str, refresh: Callable | None = None, **options: Any) -> ui.slider:
        with ui.row(wrap=False).classes("w-full max-w-xl items-center"):
            ui.label(title).classes("w-24 shrink-0")
            slider = ui.slider(**options).props(f'aria-label="{title}"')
            ui.label().classes("w-10 shrink-0").bind_text_from(slider, "value", "{:g}".format)
        return self.persist(title, slider, refresh)

    def add_view(self, caption: str, compute: Callable, width: int, *filenames: str) -> View:
        """Show the signals that `compute` returns, with a download button for each file name."""
        view = View(caption, lambda: self.explorer.to_image(compute()), width)
        with view.column:
            self.add_downloads(compute, *filenames)
        return view

    def add_downloads(self, compute: Callable[[], Tensor], *filenames: str) -> None:
        def write_file(name: str) -> bytes:
            with tempfile.TemporaryDirectory() as directory:
                path, signals = Path(directory, name), compute()
                writing.save_signals(path, [signals], self.model.config, exact=len(signals) == 1)
                return path.read_bytes()

        async def download(name: str) -> None:
            if content := await run_in_worker(partial(write_file, name)):
                ui.download.content(content, name)

        with ui.row().classes("gap-1"):
            for name in filenames:
                add_button(f"Save {name}", partial(download, name))

    def build_selection(self) -> None:
        explorer, self.slot_refreshers, self.badges = self.explorer, [], []
        with ui.row(wrap=False):
            for slot in "AB":
                view = self.add_view(slot, partial(self.state.get, slot), 150)
                self.slot_refreshers.append(view.refresh)
                with view.column:
                    upload = ui.upload(auto_upload=True, max_file_size=MAX_UPLOAD_BYTES)
                    upload.classes("hidden").on_upload(partial(self.on_upload, slot))
                    upload.on_rejected(lambda: notify("The limit is 64 MB for a file", "negative"))
                    # A browser opens a file dialog only in the handler of a user's click.
                    script = f"() => getElement({upload.id}).$refs.qRef.pickFiles()"
                    add_button(f"Upload {slot}").on("click", js_handler=script)
        with ui.row().classes("items-center gap-2"):
            ui.label(f"Click one of the {explorer.kind} to set").classes(CAPTION)
            self.target = self.persist("target", ui.toggle([*"AB"], value="A").props("size=sm"))
        with ui.grid(columns=4 if explorer.examples.ndim == 4 else 2).classes("w-full gap-1"):
            for index, source in enumerate(explorer.thumbnails):
                with add_button("", partial(self.select, None, index)) as button:
                    button.props["aria-label"] = f"Example {explorer.names[index]}"
                    ui.interactive_image(source).classes("w-full")
                    self.badges.append(ui.badge().props("floating"))

    async def on_upload(self, slot: str, event: events.UploadEventArguments) -> None:
        def read_upload() -> Tensor:
            if len(signals := self.model.read(path)) > 1:
                raise GonError(f"{path} holds {len(signals):,} examples; upload one")
            return signals.resize(self.model.config.size).take()

        event.sender.run_method("reset")  # so that the same file can be picked again
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "upload" + Path(event.file.name).suffix[:8])
            await event.file.save(path)
            signal = await run_in_worker(read_upload, (str(path), event.file.name))
        if signal is not None:
            await self.select(slot, None, signal)

    def build_morph(self) -> list[Callable]:
        @lru_cache(1)
        def compute_path(start: Tensor, end: Tensor) -> Tensor:
            first, last = self.model.encode_batch(torch.cat([start, end]))
            return self.model.interpolate(first, last, FRAME_COUNT)

        def render_frames(index: Any = slice(None)) -> Tensor:
            return self.model.render(compute_path(self.state["A"], self.state["B"])[index])

        frame = self.add_view("Between A and B", lambda: render_frames([slider.value]), 280)
        slider = self.add_slider("From A to B", frame.refresh, min=0, max=FRAME_COUNT - 1, value=32)
        strip = self.add_view("The whole path", lambda: render_frames(slice(0, None, 8)), 760)
        self.add_downloads(render_frames, "morph.gif", "morph.npy")
        return [frame.refresh, strip.refresh]

    def build_sample(self) -> list[Callable]:
        def sample() -> Tensor:
            options = {"label": label.value, "temperature": temperature.value}
            return self.model.sample(SAMPLE_COUNT, int(seed.value or 0), **options)

        with ui.row():
            label = ui.select([*self.model.config.labels], label="Label", clearable=True)
            self.persist("label", label).classes("w-40").set_visibility(bool(label.options))
            seed = self.persist("seed", ui.number("Seed", value=0, min=0, precision=0))
        temperature = self.add_slider("Temperature", min=0, max=1.5, step=0.05, value=1)
        return [self.add_view("Samples", sample, 760, "samples.png", "samples.npy").refresh]

    def build_directions(self) -> list[Callable]:
        def move() -> Tensor:
            latent, directions = self.model.encode_batch(self.state["A"]), self.explorer.directions
            offsets = latent.new_tensor([slider.value for slider in sliders[: len(directions)]])
            return self.model.render(latent + offsets @ directions)

        with ui.row().classes("w-full"):
            view = self.add_view("A, moved in standard deviations", move, 280, "moved.png")
            with ui.column().classes("flex-1 min-w-64 gap-1"):
                sliders = [
                    self.add_slider(f"Direction {i + 1}", min=-3, max=3, step=0.1, value=0)
                    for i in range(min(DIRECTION_COUNT, self.model.config.latent_dim))
                ]
                add_button("Reset", lambda: [slider.set_value(0) for slider in sliders])
        return [view.refresh]

    def build_sketch(self) -> list[Callable]:
        explorer, scaling, last_point = self.explorer, self.model.scaling, (0.0, 0.0)
        channels, height, width = self.model.config.shape

        def get_canvas() -> Tensor:
            return self.state["history"][-1]

        def inpaint() -> Tensor:
            return self.model.inpaint(canvas := get_canvas(), ~canvas.isnan())

        def render_canvas() -> Image.Image:
            image = explorer.to_image(signal := get_canvas()).convert("RGB")
            mask = Image.fromarray(signal[0, 0].isnan().numpy())
            image.paste(ERASED_COLOR, mask=mask.resize(image.size, Image.Resampling.NEAREST))
            return image

        async def truncate_history(length: int) -> None:
            self.state["history"] = self.state["history"][:length] or [self.state["A"]]
            await self.refresh()

        async def on_mouse(event: events.MouseEventArguments) -> None:
            nonlocal last_point
            if not (event.buttons and canvas.image.source):
                return
            point = event.image_x * width / canvas.width, event.image_y * width / canvas.width
            if event.type != "mousemove":  # a new stroke
                last_point = point
                self.state["history"].append(get_canvas())
            mask, thickness = Image.new("1", (width, height)), math.ceil(brush.value / 100 * width)
            ImageDraw.Draw(mask).line([last_point, point], 1, thickness)
            ImageDraw.Draw(mask).circle(last_point := point, (thickness - 1) / 2, 1)
            pixel = ImageColor.getcolor(color.value, "RGB" if channels == 3 else "L")
            levels = torch.tensor(pixel, device=self.model.device).view(-1, 1, 1) / 255
            paint = (scaling.low + levels * (scaling.high - scaling.low)).cpu()
            paint = paint if tool.value == "Draw" else math.nan
            self.state["history"][-1] = get_canvas().where(~torch.tensor(np.array(mask)), paint)
            await self.refresh()

        with ui.row().classes("items-center"):
            tool = self.persist("tool", ui.toggle(["Draw", "Erase"], value="Draw").props("no-caps"))
            color = ui.color_input("Color", value="#ffffff").classes("w-32").props("readonly")
            self.persist("color", color)
            add_button("Undo", partial(truncate_history, -1))
            add_button("Start again", partial(truncate_history, 1))
        brush = self.add_slider("Brush", min=2, max=40, value=8)
        with ui.row():
            names = ["mousedown", "mouseenter", "mousemove"]
            canvas = View("A, to draw on", render_canvas, 240, on_mouse=on_mouse, events=names)
            output = self.add_view("Reconstructed", lambda: explorer.reconstruct(get_canvas()), 240)
            filled = self.add_view("Filled where erased", inpaint, 240, "sketch.png", "sketch.npy")
        return [canvas.refresh, output.refresh, filled.refresh]

    def build_map(self) -> list[Callable]:
        explorer, size = self.explorer, (MAP_LENGTH, MAP_LENGTH)

        def reconstruct() -> Tensor:
            return explorer.reconstruct(self.state[self.target.value])

        async def refresh_map() -> None:
            circles, marks, points = "", "", await run_in_worker(lambda: explorer.map_points)
            for index, (x, y) in enumerate(points.tolist()):
                color = PALETTE[min(explorer.labels[index], len(PALETTE) - 1)]
                circles += f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{color}"/>'
                if slots := self.get_slots(index):
                    marks += f'<circle cx="{x}" cy="{y}" r="8" fill="none" stroke="black"/>'
                    marks += f'<text x="{x}" y="{y - 11}" text-anchor="middle">{slots}</text>'
            image.content = circles + marks

        async def on_click(event: events.MouseEventArguments) -> None:
            if image.content:
                offsets = explorer.map_points - torch.tensor([event.image_x, event.image_y])
                await self.select(None, int(offsets.norm(dim=1).argmin()))

        with ui.row().classes("w-full"):
            with ui.column().classes("gap-1 max-w-full").style(f"width: {MAP_LENGTH}px"):
                ui.label(f"The latents of the {explorer.kind}. Click one").classes(CAPTION)
                image = ui.interactive_image(size=size, on_mouse=on_click).props("aria-label=Map")
                image.classes("w-full ring ring-gray-300 cursor-pointer font-bold")
                with ui.row().classes("gap-3"):
                    for name, color in zip(explorer.label_names, PALETTE[:-1]):
                        ui.label(f"● {name}").style(f"color: {color}")
            view = self.add_view("The selection, reconstructed", reconstruct, 240)
        return [refresh_map, view.refresh]


async def run_in_worker(function: Callable, rename: tuple[str, str] = ("", "")) -> Any:
    """Call `function`, and show its messages on the page. After a `GonError`, return None."""

    def call() -> Any:
        logging.getLogger("gon").addHandler(handler)
        try:
            return function()
        finally:
            logging.getLogger("gon").removeHandler(handler)

    handler = logging.handlers.BufferingHandler(capacity=1000)
    try:
        result = await asyncio.get_running_loop().run_in_executor(_executor, call)
    except GonError as error:
        return notify(FLAG_ADVICE.sub("", str(error)).replace(*rename), "negative")
    for record in handler.buffer:
        notify(FLAG_ADVICE.sub("", record.getMessage()).replace(*rename), "info")
    return result


def notify(message: str, kind: Any) -> None:
    ui.notify(message, type=kind, multi_line=True, close_button=True)


def add_button(text: str, on_click: Callable | None = None) -> ui.button:
    return ui.button(text, on_click=on_click).props("flat dense no-caps")


def to_data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
