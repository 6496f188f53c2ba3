"""Each example runs to completion, with a few steps on a small input."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

import gon
from tests.helpers import needs_scikit_image

ARGUMENTS = {
    "image": {"size": 16},
    "poisson": {"size": 16},
    "video": {"size": (2, 9, 11)},
    "signed_distance": {"steps": 40, "resolution": 16},
    "helmholtz": {},
    "wave_equation": {},
    "tour": {},
    "gradient_gon": {},
    "minimal_gon": {"steps": 1},
}
SCIKIT_IMAGE_EXAMPLES = {"image", "poisson", "signed_distance"}
ROOT = Path(gon.__file__).parents[1]


def test_every_example_is_tested():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {
        *ARGUMENTS,
        "__init__",
        "common",
    }


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_scikit_image if name in SCIKIT_IMAGE_EXAMPLES else ())
        for name in ARGUMENTS
    ],
)
def test_example_prints_its_error_and_writes_an_image(name, capsys, monkeypatch):
    read = gon.data.read
    monkeypatch.setattr("gon.data.read", lambda source: read(source).subset(slice(50)))
    monkeypatch.setattr("examples.minimal_gon.WIDTH", 16)
    importlib.import_module(f"examples.{name}").main(
        **{"steps": 3, "out": Path()} | ARGUMENTS[name]
    )
    output = capsys.readouterr().out
    assert re.search(r"\d\.\d", output) and "nan" not in output
    assert Path(f"{name}.png").stat().st_size > 1000


@needs_scikit_image
def test_point_clouds_are_read_with_their_normals():
    from examples import signed_distance

    sphere = trimesh.creation.icosphere(1)
    sphere.export("cloud.ply", vertex_normal=True)
    np.savetxt("cloud.xyz", np.hstack([sphere.vertices, 3 * sphere.vertex_normals]))
    for name in ("cloud.ply", "cloud.xyz"):
        points, normals = signed_distance.read_point_cloud(Path(name))
        torch.testing.assert_close(points, normals, atol=0.02, rtol=0)
