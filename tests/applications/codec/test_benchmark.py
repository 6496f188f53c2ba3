import json
from pathlib import Path

import pytest

from eval import common, compression
from tests.applications.codec.test_compression import make_pixels
from tests.helpers import needs_constriction, save_image


@needs_constriction
def test_kodak_benchmark_records_every_codec(monkeypatch, tmp_path):
    for module, name in (common, "RESULTS"), (compression, "RUNS"), (compression, "PICTURES"):
        monkeypatch.setattr(module, name, tmp_path)
    for index in range(12):
        save_image(f"train/{index}.png", make_pixels(24, 24))
    save_image("test/0.png", make_pixels(96, 128))
    compression.measure_kodak(Path("train"), Path("test"), 0.01, (5,), "cpu")
    rows = json.loads(next(tmp_path.glob("*/compression-kodak.json")).read_text())["rows"]
    assert {row["method"] for row in rows} == {"GON", "JPEG", "WEBP", "AVIF", "AVIF for PSNR"}
    assert rows[0]["PSNR"] > 30 and rows[0]["size over estimate"] == pytest.approx(1, abs=0.1)
    assert Path("compression-kodak.png").exists()
