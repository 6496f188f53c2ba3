"""Each benchmark runs to completion on a small input, and its measurements are computed right."""

import inspect
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import eval.gpu
import gon
from eval import (
    ablation,
    accuracy,
    activations,
    anomalies,
    common,
    compression,
    defaults,
    downstream,
    inpainting,
    native,
    samples,
    scale,
    showcase,
    speed,
)
from eval.reference import ReferenceGON
from gon.cli import main
from gon.data.named import read_named
from gon.decoders.defaults import SIREN_SIZES, SirenSize
from gon.evaluation.features import train_classifier
from tests.helpers import make_sine_waves, needs_constriction, needs_scikit_image

IMAGES, SECONDS = Path("images"), 0.01
CODEC_ARGUMENTS = {"seconds": SECONDS, "qualities": (1,)}
# Each benchmark's arguments, the results that it writes, and a column that is not a timing.
BENCHMARKS = {
    ablation.main: ({"steps": 1, "width": 8, "batch_size": 2}, "ablation", "test SSE"),
    accuracy.main: (
        {"rows": ("mnist32x32-256",), "methods": ("siren", "autoencoder")},
        "accuracy/*",
        "sse",
    ),
    activations.main: ({"steps": 1}, "activations", "relative error"),
    anomalies.measure_digits: ({"steps": 1, "held_out": (3,)}, "anomalies-digits", "AUROC"),
    anomalies.measure_heartbeats: (
        {"table": Path("beats.txt"), "count": 12, "steps": 1},
        "anomalies-*",
        "AUROC",
    ),
    anomalies.measure_marks: (
        {"directory": IMAGES, "name": "a", "steps": 1},
        "anomalies-a",
        "AUROC",
    ),
    anomalies.measure_parts: ({"directory": Path("parts"), "steps": 1}, "anomalies-parts", "AUROC"),
    compression.measure_cifar10: (CODEC_ARGUMENTS, "compression-cifar10", "bpp"),
    compression.measure_kodak: (
        CODEC_ARGUMENTS | {"training": IMAGES, "test": IMAGES},
        "compression-kodak",
        "bpp",
    ),
    defaults.measure_defaults: ({"data": IMAGES}, "defaults/images", "error_over_pca"),
    defaults.measure_stability: (
        {"data": IMAGES, "steps": 1, "seeds": 1},
        "stability/images",
        "median_error_over_pca",
    ),
    inpainting.main: ({"count": 8, "flow_steps": 1}, "inpainting*", "GON"),
    downstream.measure_probes: ({}, "probes", "5-NN"),
    downstream.measure_seams: ({"seconds": SECONDS, "count": 6}, "seams", "GON"),
    downstream.measure_upscaling: (
        {"seconds": SECONDS, "count": 6},
        "upscaling",
        "trained at full size",
    ),
    native.main: (
        {"training": IMAGES, "test": IMAGES, "seconds": SECONDS, "large_size": (40, 60)},
        "native",
        "PSNR",
    ),
    samples.measure_directory: (
        {"data": IMAGES, "seconds": SECONDS, "count": 5},
        "samples/*",
        "frechet",
    ),
    samples.measure_morphs: ({"pairs": 2}, "morphs", "length"),
    samples.measure_priors: (
        {"row": "mnist-32", "count": 8, "flow_seconds": (SECONDS,)},
        "samples/*",
        "frechet",
    ),
    samples.measure_variational: ({"steps": 1, "width": 8}, "variational", "test ELBO"),
}
MODULE_MARKS = {"eval.activations": needs_scikit_image, "eval.compression": needs_constriction}
NATIVE = {"native": True, "depth": 1}
CALL_SECONDS, PROCESS_SECONDS, PROCESS_MEGABYTES = 0.25, 3.0, 700.0
REAL_FUNCTIONS = SimpleNamespace(
    measure_call=common.measure_call, measure_process=common.measure_process
)


def read_small_dataset(name, split, root):
    digits = read_named("mnist-sample", split, None).subset(slice(40))
    values = digits.take_raw().numpy()
    if name == "cifar10":
        values = digits.resize(32).take().expand(-1, 3, -1, -1).mul(255).byte().numpy()
    return gon.data.SignalDataset(values, name).with_labels(torch.arange(40) % 10)


def run_in_process(*arguments):
    if arguments[0] == "-m" and "--help" not in arguments:
        main([*map(str, arguments[2:])])
    return PROCESS_SECONDS, PROCESS_MEGABYTES


def call_once(function, *budget, **options):
    function()
    return CALL_SECONDS


@pytest.fixture(autouse=True)
def shrink_benchmarks(monkeypatch):
    """Use small datasets and networks, fixed timings, and this test's directory for outputs."""
    sizes = {0: SirenSize(width=8, depth=2, anchor_count=8, lr=1e-3)}
    for name, value in {
        "gon.applications.inpainting.MAX_SAMPLES": 16,
        "gon.data.reader.read_named": read_small_dataset,
        "gon.decoders.defaults.SIREN_SIZES": dict.fromkeys(SIREN_SIZES, sizes),
        "gon.evaluation.samples.choose_features": train_classifier,
        "gon.evaluation.features.CLASSIFIER_SCHEDULE": gon.config.Schedule(steps=1),
        "gon.graph_paths.MAX_NODES": 50,
        "gon.optimization.backend._can_compile": lambda device: False,
        "gon.training.presets.QUICK_STEPS": 2,
        "gon.training.presets.TUNED_SECONDS": {"cpu": SECONDS, "cuda": SECONDS},
        "gon.training.prior.MIN_LABEL_COUNT": 1,
        "torch.compile": lambda function, **options: function,
        "eval.accuracy.SECONDS": {"cpu": SECONDS, "cuda": SECONDS},
        "eval.activations.LEARNING_RATES": (1e-3,),
        "eval.activations.METHODS": ("sine", "fourier"),
        "eval.compression.PILLOW_QUALITIES": {"JPEG": (50,)},
        "eval.compression.TUNED_QUALITIES": {"AVIF for PSNR": (50,)},
        "eval.inpainting.FRACTIONS": (0.05,),
        "eval.inpainting.MASK_COUNT": 1,
        "eval.scale.TRAIN_FLAGS": ("--width", 8, "--depth", 2, "--steps", 1),
        "eval.scale.IMAGE_SIZE": (24, 32),
        "eval.speed.BATCH_SIZE": 2,
        "eval.speed.DEFAULT_MODELS": [speed.DEFAULT_MODELS[0], ("native", (3, 16, 16), NATIVE)],
        "eval.speed.HUGE_LENGTH": 50,
        "eval.speed.LARGE_COUNT": 60,
        "eval.speed.LARGE_SHAPE": (3, 40, 40),
        "eval.speed.ODD_SHAPE": (3, 13, 22),
        "eval.speed.disable_memory_release": lambda: None,
        "eval.speed.measure_peak_flops": lambda device, dtype=None: 1e9,
    }.items():
        monkeypatch.setattr(name, value)
    replacements = {name: Path(name) for name in ("RESULTS", "PICTURES", "RUNS")}
    for directory in replacements.values():
        directory.mkdir()
    replacements |= {"measure_process": run_in_process, "measure_call": call_once}
    for module in [module for name, module in sys.modules.items() if name.startswith("eval.")]:
        for name in replacements.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, replacements[name])


def write_images(count):
    for index in range(count):
        (IMAGES / str(index % 2)).mkdir(parents=True, exist_ok=True)
        scale.write_random_image(f"{IMAGES}/{index % 2}/{index}.png", 24, 24)


def read_rows(pattern):
    paths = Path("RESULTS").glob(f"*/{pattern}.json")
    return [row for path in paths for row in json.loads(path.read_text())["rows"]]


def test_every_benchmark_module_is_tested():
    modules = {function.__module__.removeprefix("eval.") for function in BENCHMARKS}
    modules |= {"gpu", "scale", "showcase", "speed"}  # by tests of their own
    modules |= {"__init__", "autoencoder", "common", "reference", "explore"}
    assert modules == {path.stem for path in Path(common.__file__).parent.glob("*.py")}


@pytest.mark.parametrize(
    "function",
    [pytest.param(key, marks=MODULE_MARKS.get(key.__module__, ())) for key in BENCHMARKS],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)
def test_benchmark_stores_positive_finite_scores(function):
    arguments, pattern, column = BENCHMARKS[function]
    write_images(
        40
        if function in (samples.measure_directory, anomalies.measure_marks, anomalies.measure_parts)
        else 4
    )
    for split in "train", "test/good", "test/defective":
        shutil.copytree(IMAGES / ("1" if split == "train" else "0"), f"parts/{split}")
    np.savetxt("beats.txt", np.column_stack([1 + np.arange(30) // 20, make_sine_waves(30)]))
    function(**arguments)
    scores = [row[column] for row in read_rows(pattern) if column in row]
    assert scores and all(0 < abs(score) < math.inf for score in scores)


def test_results_are_stored_with_their_metadata():
    rows = [{"name": "a", "value": 0.123456}, {"name": "b", "history": [1, 2]}]
    common.save_results("group/name", rows, "cpu", seed=3)
    stored = json.loads((common.get_results_directory("cpu") / "group/name.json").read_text())
    metadata = {"commit": common.COMMIT, "seed": 3, "torch": torch.__version__}
    assert stored == metadata | {"hardware": common.describe_hardware("cpu"), "rows": rows}
    assert common.format_table(rows) == "| name | value |\n| --- | --- |\n| a | 0.1235 |\n| b |  |"


def test_call_timing_is_the_median_after_warmup(monkeypatch):
    durations, elapsed = iter([100, 1, 9, 2]), []
    monkeypatch.setattr(common, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed)))
    assert REAL_FUNCTIONS.measure_call(lambda: elapsed.append(next(durations)), budget=11) == 2
    assert elapsed == [100, 1, 9, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
def test_process_measurement_gives_the_childs_own_peak_memory():
    assert 50 < REAL_FUNCTIONS.measure_process("-c", "b'x' * 50_000_000")[1] < 100
    with pytest.raises(subprocess.CalledProcessError):
        REAL_FUNCTIONS.measure_process("-c", "exit(1)")


def test_speed_ratio_is_the_baseline_over_the_value(monkeypatch):
    durations = iter([6.0, 2.0, 3.0])  # nested autograd, compiled, eager
    monkeypatch.setattr("eval.speed.measure_call", lambda function, **options: next(durations))
    speed.main(("laplacian",), "cpu")
    assert read_rows("speed-laplacian") == [
        {"name": "compiled", "unit": "ms", "value": 2000, "baseline": 6000, "ratio": 3},
        {"name": "eager", "unit": "ms", "value": 3000, "baseline": 6000, "ratio": 2},
    ]


@pytest.mark.parametrize(
    "part, name, column, expected",
    [
        ("calls", "encode, 60 of CIFAR", "value", 1e6 * CALL_SECONDS / 60),
        ("commands", "gon sample, 1 of 50x50, memory beyond torch and the output", "value", -0.03),
        ("default", "SIREN, MNIST, batch 8", "lower bound", 6 * 8 * 4 * 8 * (16 + 18**2) / 1e6),
        ("runs", "training steps", "value", 2),
        (
            "steps",
            "paper at CIFAR's shape, float32",
            "lower bound",
            6 * 2 * 1024 * 3 * 256**2 / 1e6,
        ),
    ],
)
def test_speed_part_converts_its_measurements(part, name, column, expected):
    speed.main((part,), "cpu")
    rows = {row["name"]: row for row in read_rows(f"speed-{part}")}
    assert rows[name][column] == pytest.approx(expected)


def test_growth_pairs_each_command_at_both_sizes(monkeypatch):
    def run_and_count_images(*arguments):
        return run_in_process(*arguments)[0], len(list(Path("data").iterdir()))

    monkeypatch.setattr("eval.scale.measure_process", run_and_count_images)
    scale.measure_growth(row_count=12, image_count=1)
    rows = read_rows("scale-growth")
    assert [(row["MB"], row["MB at 10x"]) for row in rows] == [(1, 10)] * 17


def test_large_inputs_are_accepted_by_every_command():
    scale.measure_large(divisor=64)
    commands = {row["command"].split()[0].rstrip(",") for row in read_rows("scale-large")}
    assert commands == {"importing", "evaluate", "train", "inpaint", "fit"}


@needs_constriction
def test_large_image_is_compressed_and_restored():
    write_images(4)
    compression.measure_large(IMAGES, SECONDS, (40, 60))
    assert [row["command"] for row in read_rows("compression-large")] == ["compress", "decompress"]
    assert gon.data.read("RUNS/codec-large/restored").shape == (3, 40, 60)


@pytest.mark.parametrize("part", ["paper", "default", "laplacian"])
def test_step_benchmarks_replay_cuda_graphs(driver, part, monkeypatch):
    for name in ("reset_peak_memory_stats", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 1)
    # torch's capturable Adam checks the device of its weights in C++.
    monkeypatch.setattr(torch.optim, "Adam", lambda weights, lr, **_: torch.optim.SGD(weights, lr))
    speed.main((part,))
    assert driver.replay_count and Path(f"RESULTS/cuda/speed-{part}.json").exists()


def test_showcase_writes_an_image(digits_run):
    showcase.main(digits_run)
    assert Path("PICTURES/showcase.png").stat().st_size > 10_000


def get_gpu_outcomes():
    return {row["part"]: row["outcome"] for row in read_rows("gpu")}


def use_gpu_scripts(monkeypatch, checks, benchmarks):
    scripts = checks | benchmarks
    monkeypatch.setattr("eval.gpu.CHECKS", checks)
    monkeypatch.setattr("eval.gpu.PARTS", scripts)
    monkeypatch.setattr("eval.gpu.make_command", lambda name: [sys.executable, "-c", scripts[name]])


def test_gpu_command_runs_each_part_once_and_records_its_outcome(gpu, monkeypatch):
    for part in eval.gpu.PARTS.values():
        inspect.signature(part.func).bind(*part.args, **part.keywords)
    slow = "import time; time.sleep(60)"
    use_gpu_scripts(monkeypatch, {}, {"good": "pass", "bad": "exit(1)", "slow": slow})
    eval.gpu.main(count=1)
    assert get_gpu_outcomes() == {"good": "done"}
    with pytest.raises(SystemExit, match=r"bad$"):
        eval.gpu.main(max_seconds=2)
    assert get_gpu_outcomes() == {"good": "done", "bad": "failed"}
    with pytest.raises(SystemExit, match="bad, slow"):
        eval.gpu.main(max_seconds=0.2)
    assert get_gpu_outcomes()["slow"] == "timed out"


def test_gpu_command_runs_its_checks_concurrently(gpu, monkeypatch):
    """Each check ends only once the other has started."""
    script = "import os\nos.mkdir({!r})\nwhile not os.path.exists({!r}): pass"
    first, second = (str(Path(name).absolute()) for name in ("first", "second"))
    checks = {"first": script.format(first, second), "second": script.format(second, first)}
    use_gpu_scripts(monkeypatch, checks, {})
    eval.gpu.main(max_seconds=30)
    assert get_gpu_outcomes() == {"first": "done", "second": "done"}


def test_gpu_command_reports_why_the_gpu_is_unusable(driver):
    driver.has_kernels = False
    with pytest.raises(SystemExit, match="no kernel image"):
        eval.gpu.main()


@pytest.mark.parametrize("name", ["default", "cifar10"])
def test_gpu_command_trains_and_uses_each_default(gpu, name, monkeypatch):
    monkeypatch.setattr("gon.training.presets.QUICK_SECONDS", SECONDS)
    eval.gpu.PARTS[f"commands-{name}"]()
    directory = Path(f"RUNS/commands-{name}")
    assert any(gon.load(directory).config.anchors) and common.read_scalars(directory, "train/loss")
    assert (directory / "samples.png").exists() and (directory / "interpolations.png").exists()


def test_revision_outside_a_git_checkout_follows_the_source(monkeypatch):
    monkeypatch.setattr(common, "ROOT", Path.cwd())
    Path("gon").mkdir()
    revisions = {Path("gon/a.py").write_text(text) and common.find_revision() for text in "aab"}
    assert len(revisions) == 2


@pytest.mark.parametrize("settings", [{"join": "first"}, {}, {"grid": 2}], ids=str)
def test_reference_implementation_computes_the_same_loss(settings):
    model = gon.GON((3, 4, 6), 8, 16, 3, **settings).double()
    images = torch.rand(3, 3, 4, 6).double()
    for is_functional in (False, True):
        loss = ReferenceGON(model).compute_loss(images, is_functional)
        torch.testing.assert_close(loss, model.loss(images))
