"""What importing gon loads, and what its wheel contains. `lint-imports` checks the layers."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, STORED, TIMEOUT_SECONDS


def test_help_and_sample_avoid_slow_imports(digits_run):
    script = f"""
import sys
import gon
from gon.cli import main
try:
    main(["train", "--help"])
except SystemExit:
    assert "torch" not in sys.modules
main(["sample", {str(digits_run)!r}, "--out", "s.png"])
for name in "levels", "variational":
    main(["sample", {str(STORED)!r} + "/format-2/" + name, "--out", "s.png"])
gon.load({str(STORED)!r} + "/format-2/codec-pictures")
for name in "sympy", "torchvision", "sklearn", "torchmetrics", "tensorboard", "torch._dynamo":
    assert name not in sys.modules, name
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIMEOUT_SECONDS)


def test_wheel_trains_outside_checkout(tmp_path):
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "datasets")
    shutil.copytree(ROOT, "source", ignore=ignore)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"],
        check=True,
        timeout=TIMEOUT_SECONDS,
    )
    (wheel,) = Path("source/dist").glob("gradient_origin_networks-*.whl")
    shutil.unpack_archive(wheel, "site", "zip")
    assert Path("site/gon/py.typed").exists()
    # `python -m` puts its working directory first on the path.
    command = [sys.executable, "-m", "gon", "train", "--steps", "2", "--width", "8"]
    subprocess.run(command, cwd="site", check=True, timeout=TIMEOUT_SECONDS)
    assert Path("site/runs/mnist-sample/model.safetensors").exists()
