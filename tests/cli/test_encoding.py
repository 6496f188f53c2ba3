from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

import gon
from tests.helpers import make_gaussian_images, make_sine_waves, needs_constriction


def test_decode_inverts_encode(run_cli, digits_run, trained_model, files, digits):
    run_cli("encode", digits_run, "set", "--out", "z.npz")
    arrays = np.load("z.npz")
    assert arrays["names"].tolist() == [file.name for file in files]
    assert arrays["errors"].argmax() == 2
    run_cli("decode", digits_run, "z.npz", "--out", "x.npy")
    np.testing.assert_allclose(
        np.load("x.npy")[:2], trained_model.reconstruct(digits[:2]), atol=1e-4
    )
    run_cli("encode", digits_run, "mnist-sample", "--out", "z.npz", "--force")
    assert np.load("z.npz")["labels"][:3].tolist() == [7, 2, 1]


@pytest.mark.parametrize(("is_finished", "name"), [(True, "z.npz"), (False, "z.csv")])
def test_latents_decode_after_further_training(run_cli, tiny_options, is_finished, name):
    def interrupt(report, model):
        if not is_finished:
            raise InterruptedError

    np.save("set.npy", 5 * make_gaussian_images(40, 16)[:, 0])
    try:
        gon.train(
            "set.npy", "run", callback=interrupt, prior="gaussian", latent_dim=2, **tiny_options
        )
    except InterruptedError:
        assert not is_finished
    run_cli("encode", "run", "set.npy", "--out", name)
    expected = gon.load("run").reconstruct("set.npy")
    longer = gon.train(out="run", resume=True, steps=60)
    assert not np.allclose(longer.reconstruct("set.npy"), expected, atol=1e-4)
    run_cli("decode", "run", name, "--out", "x.npy")
    assert_close(np.load("x.npy")[:, 0], expected.numpy())


def test_inpaint_keeps_observed_pixels_and_its_result_needs_force(run_cli, digits_run, files):
    original = np.kron(np.asarray(Image.open(files[0])), np.ones((2, 2), np.uint8))
    observed = np.random.default_rng(0).random((56, 56)) < 0.3
    Image.fromarray(original * observed).save("holes.png")
    Image.fromarray(observed).save("mask.png")
    run_cli(
        *(
            command := [
                "inpaint",
                digits_run,
                "holes.png",
                "--mask",
                "mask.png",
                "--out",
                "filled.png",
            ]
        )
    )
    filled = np.asarray(Image.open("filled.png"))
    assert (filled[observed] == original[observed]).all()
    assert np.abs(filled.astype(int) - original).mean() < 10
    with pytest.raises(SystemExit, match="--force"):
        run_cli(*command)


def test_inpaint_to_a_directory_keeps_the_values_of_an_array(run_cli, tiny_options):
    gon.train(values := 280 + make_sine_waves(40, 8), "run", prior="gaussian", **tiny_options)
    values[0, 3] = np.nan
    np.save("gaps.npy", values[:2])
    run_cli("inpaint", "run", "gaps.npy", "--out", "filled")
    first, second = map(np.load, sorted(Path("filled").iterdir()))
    assert 278 < first[3] < 282
    assert np.delete(first, 3).tolist() == np.delete(values[0], 3).tolist()
    assert second.tolist() == values[1].tolist()


@needs_constriction
def test_decompress_finds_the_archived_codec(run_cli, files):
    gon.train("set", "run", quality=5, steps=2, batch_size=2, device="cpu")
    assert "5 signals" in run_cli("compress", "run", "set", "--out", "set.gon")
    run_cli("decompress", "run", "set.gon", "--out", "before")
    other = gon.load("run")
    other.archive(Path("run"))
    next(other.decoder.parameters()).data.add_(0.1)
    gon.save(other, "run")
    run_cli("decompress", "run", "set.gon", "--out", "after_v1.0")
    for file in files:
        assert Path("after_v1.0", file.name).read_bytes() == Path("before", file.name).read_bytes()


def test_anomalies_lists_the_highest_score_first(run_cli, digits_run, files):
    lines = run_cli("anomalies", digits_run, "set", "--out", "highest.png").splitlines()
    assert len(lines) == 6 and lines[0].endswith("'2.png'")
