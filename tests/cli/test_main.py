import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gon
from gon.config import TRAIN_OPTIONS
from tests.helpers import ROOT, TIMEOUT_SECONDS, make_gaussian_images, save_image, to_uint8

SCRIPT = ROOT / "train.py"


def read_files():
    paths = (path for path in Path().rglob("*") if ".cache" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths if path.name != "runs"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data mnsit", "mnsit.*did you mean mnist"),
        ("train --latent-dim 0", "--latent-dim"),
        ("train --lr nan", "--lr"),
        ("train --loss l2 --data set", "--loss.*mse, l1, bce"),
        ("train --decoder sirne --data set", "--decoder.*siren"),
        ("train --init nowhere", "nowhere.* does not exist"),
        ("train --device cuda:99", "--device cuda:99"),
        ("train --width 1000000 --data set", "limit.*--width"),
        ("train --size 100000", "limit.*--size"),
        ("train --out set/0.png", "cannot write to set/0.png"),
        ("evaluate nowhere", "nowhere.* does not exist"),
        ("prior nowhere", "nowhere.* does not exist"),
        ("sample RUN --out set/0.png/a.png", "cannot write --out"),
        ("sample RUN --out a.txt", "must end in .png"),
        ("sample RUN --out a.csv", "only 1-D signals"),
        ("sample RUN --out a.png --count 0", "--count.*at least 1"),
        ("sample RUN --out a.png --count 1000000", "limit.*--count"),
        ("sample RUN --out a.png --size 5 5 5", "--size"),
        ("sample RUN --out a.png --label cat", "--label"),
        ("sample RUN --out set", "not empty"),
        ("reconstruct RUN set --count -1 --out a.png", "--count.*at least 1"),
        ("reconstruct RUN set/0.png --out set/../set/0.png", "overwrite an input"),
        ("reconstruct RUN set --out set/1.png", "overwrite an input"),
        ("interpolate RUN set/0.png --out a.png", "at least two"),
        ("interpolate RUN --steps 1 --out a.png", "--steps.*at least 2"),
        ("encode RUN set --out a/", r"must end in \.npz"),
        ("decode RUN other.npz --out a.png", r"other.npz.*\(N, 32\)"),
        ("decode RUN newer.npz --out a.png", "newer.npz.*upgrade"),
        ("decode RUN nan.npz --out a.png", "nan.npz.*NaN"),
        ("inpaint RUN set --out a.png", "--mask"),
        ("inpaint RUN --out a.png", "no gaps; pass --mask"),
        ("compress RUN --out a.gon", "INPUT"),
        ("compress RUN set --out a.gon", "--quality"),
        ("render RUN --out a.png", "holds a GON"),
    ],
)
def test_user_error_is_one_line_and_changes_no_file(run_cli, digits_run, files, command, message):
    np.savez("other.npz", latents=np.zeros((2, 16)))
    np.savez("nan.npz", latents=np.full((2, 32), np.nan))
    np.savez("newer.npz", latents=np.zeros((2, 32)), format=99)
    expected = read_files()
    with pytest.raises(SystemExit, match=f"^gon: [^\n]*{message}[^\n]*$"):
        run_cli(*command.replace("RUN", str(digits_run)).split())
    assert read_files() == expected


def test_train_script_help_lists_every_option_without_importing_torch():
    command = [sys.executable, "-X", "importtime", SCRIPT, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", result.stdout)}
    assert flags >= {"data", "out", *TRAIN_OPTIONS}
    assert "None" not in result.stdout
    assert "tyro" in result.stderr and "torch" not in result.stderr


def test_train_script_reports_a_full_disk_in_one_line(files):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    command = [sys.executable, "-B", SCRIPT, *"--data set --steps 2 --width 16".split()]
    result = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_file_size, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("gon: cannot write runs/set/")
    assert not list(Path().rglob("*.partial"))


def test_control_characters_are_escaped(run_cli, tiny_options, capsys):
    name = "\x1b[2Jred"
    for index, image in enumerate(to_uint8(make_gaussian_images(12, 8, 8))):
        save_image(f"{name}/{name}/{index}.png", image)
    gon.train(name, run := f"{name}-run", **tiny_options)
    outputs = [capsys.readouterr().err, run_cli("evaluate", run)]
    Path(name, f"{name}.png").write_bytes(b"")
    for command in ("sample", run, "--label", "x", "--out", "a.png"), ("train", "--data", name):
        with pytest.raises(SystemExit) as error:
            run_cli(*command)
        outputs.append(str(error.value))
    assert all("\x1b" not in text and r"\x1b[2Jred" in text for text in outputs)
