import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch.nn.functional import interpolate
from torch.testing import assert_close

import gon
from gon.applications.anomalies.calibration import _group_near_duplicates
from tests.helpers import make_gaussian_images, save_image, to_uint8

STORED = Path(__file__).parents[1] / "stored"
SIZE = (40, 48)


def make_parts(count, *size):
    """Gaussian bumps with sensor noise, each at its own exposure."""
    exposures = 0.5 + 0.3 * torch.rand(count, *[1] * (1 + len(size)))
    return (0.3 + 0.7 * make_gaussian_images(count, *size)) * exposures + 0.01 * torch.randn(
        count, 1, *size
    )


def make_retakes(count, repeats):
    """`count` textures, each under `repeats` exposures."""
    textures = interpolate(torch.randn(count, 1, 20, 20), (40, 40))
    images = (0.5 + 0.05 * textures).repeat_interleave(repeats, 0)
    return images * (0.7 + 0.3 * torch.rand(len(images), 1, 1, 1)) + 0.005 * torch.randn_like(
        images
    )


def calibrate_untrained(data, latent_dim=16, **settings):
    model = gon.GON(data.shape[1:], latent_dim, width=16, depth=2, **settings)
    gon.calibrate(model, data)
    return model


def train_small(data, output_directory="run", **options):
    defaults = {"steps": 10, "width": 16, "depth": 2, "batch_size": 16, "prior": "gaussian"}
    return gon.train(data, output_directory, device="cpu", **defaults | options)


@pytest.fixture(scope="module")
def parts_run(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("parts")
    with pytest.MonkeyPatch.context() as patch:  # calibrate on all examples
        patch.setattr("gon.api.callbacks.MIN_FINAL_VALUES", 4_000_000)
        train_small(make_parts(300, *SIZE), directory, decoder="trunk")
    return directory


@pytest.fixture
def test_directory():
    for index, image in enumerate(to_uint8(make_parts(12, *SIZE))):
        save_image(f"set/test/good/{index}.png", image)
    for index, image in enumerate(to_uint8(make_parts(6, *SIZE))):
        mask = np.zeros_like(image)
        mask[5 * index : 5 * index + 4, 20:24] = 255
        save_image(f"set/test/hole/{index}.png", np.where(mask, 0, image))
        save_image(f"set/ground_truth/hole/{index}_mask.png", mask)
    return "set/test"


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((96,), {}),
        ((24, 32), {"decoder": "siren"}),
        ((24, 32), {"decoder": "conv"}),
        ((24, 32), {"decoder": "trunk", "latent_dim": 16}),
        ((24, 32), {"decoder": "trunk", "grid": (3, 4), "global_dim": 0}),
        ((24, 32), {"decoder": "trunk", "grid": (3, 4), "global_dim": 8}),
        ((24, 32), {"native": True, "size": 16}),
        ((8, 12, 12), {}),
    ],
    ids=str,
)
def test_small_defect_is_located_at_corners_and_center(size, options):
    model = train_small(make_parts(100, *size), **options)
    for start in [0] * len(size), [n // 2 for n in size], [n - 3 for n in size]:
        marked = make_parts(4, *size)
        marked[:, :, *(slice(index, index + 3) for index in start)] = 0
        result = model.anomalies(marked)
        assert result.unusual.all() and result.maps.shape == (4, 1, *size)
        peaks = np.array(np.unravel_index(result.maps.flatten(1).argmax(1).numpy(), size)).T
        assert np.abs(peaks - start - 1).max() <= 2
    assert model.anomalies(make_parts(60, *size)).unusual.sum() <= 9


def test_two_levels_are_scored_against_the_global_level(parts_run):
    model, images = gon.load(parts_run), make_parts(2, *SIZE)
    assert model.layout.global_dim
    expected = model.render(model.layout.without_grid(model.encode(images)))
    residuals = model.detector.compute_residuals(model, images)[0]
    assert_close(
        residuals, model.standardise(images) - model.standardise(expected), atol=0.02, rtol=0
    )


def test_marks_are_found_among_sharp_edged_objects_in_varied_poses():
    def make_objects(count):
        angles, shifts = 7 * torch.rand(count, 1), 0.4 * torch.rand(count, 1, 2) - 0.2
        y, x = (gon.coordinate_grid((64, 64)) - shifts).unbind(2)
        u, v = y * angles.cos() + x * angles.sin(), x * angles.cos() - y * angles.sin()
        inside = (32 * torch.minimum(0.7 - u.abs(), 0.4 - v.abs())).clamp(0, 1)
        return (0.2 + 0.6 * inside + 0.01 * torch.randn_like(u)).view(count, 1, 64, 64)

    model, images = train_small(make_objects(100), decoder="trunk"), make_objects(80)
    for image, (top, left) in zip(images[40:], torch.randint(59, (40, 2))):
        window = image[:, top : top + 5, left : left + 5]
        window.fill_(0.2 if window.mean() > 0.5 else 0.8)
    assert roc_auc_score(np.arange(80) >= 40, model.anomalies(images).scores) > 0.95


def test_false_positive_rate_follows_false_alarms(trained_model, parts_run):
    digits = gon.data.read("mnist-sample:test").take()
    gon.calibrate(trained_model, digits[::2])
    # The run's threshold rests on only 30 validation examples, so its rate is less exact.
    cases = (trained_model, digits[1::2], 2), (gon.load(parts_run), make_parts(500, *SIZE), 2.5)
    for model, normal, tolerance in cases:
        scores = model.anomalies(normal).scores
        for rate in 0.05, 0.2:
            threshold = model.anomalies(normal[:1], rate).threshold
            assert rate / 3 < (scores > threshold).float().mean() < tolerance * rate


def test_blank_and_noise_frames_fail(trained_model, parts_run):
    for model in trained_model, gon.load(parts_run):
        blank = torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1).expand(3, *model.config.shape)
        result = model.anomalies(torch.cat([blank, torch.rand(5, *model.config.shape)]), 0.01)
        assert result.unusual.all() and result.scores.isfinite().all()
        assert result.reasons[0] == "too plain"


def test_noise_fails_among_noisy_images():
    coarse = interpolate(torch.rand(40, 3, 8, 8), (24, 24))
    images = coarse.lerp(torch.rand_like(coarse), 0.3 * torch.rand(40, 1, 1, 1))
    assert train_small(images).anomalies(0.2 + 0.6 * torch.rand(20, 3, 24, 24)).unusual.all()


@pytest.mark.parametrize("count", [40, 60])  # all of the 40 are held out, so only blanks train
def test_dominant_duplicate_passes_and_noise_fails(digits, count):
    images = torch.cat([digits[:count], torch.zeros(400 - count, 1, 28, 28)])
    model = train_small(images, decoder="trunk")
    result = model.anomalies(torch.cat([images[-1:], torch.rand(20, 1, 28, 28)]))
    assert result.unusual.tolist() == [False] + [True] * 20


def test_100_examples_calibrate_a_threshold_that_marks_exceed(digits, capsys):
    model, marked = train_small(digits[:100]), digits[100:].clone()
    marked[..., 1:6, 1:6] = 1
    assert model.anomalies(marked).unusual.float().mean() > 0.9
    assert model.anomalies(digits[100:]).unusual.float().mean() <= 0.1
    assert "Too few" not in capsys.readouterr().err


def test_grayscale_model_rejects_color_input(parts_run):
    stained = to_uint8(make_parts(1, *SIZE))[0][..., None].repeat(3, 2)
    save_image("gray.png", stained)
    stained[6:18, 6:18, 0] = 255
    save_image("stained.png", stained)
    assert len(gon.load(parts_run).anomalies("gray.png").scores) == 1
    with pytest.raises(gon.GonError, match=r"stained\.png is in color"):
        gon.load(parts_run).anomalies("stained.png")


def test_dead_sensor_fails_but_other_units_raise():
    signals = 280 + 10 * make_parts(150, 64)
    model = train_small(signals)
    result = model.anomalies(torch.cat([0 * signals[:1], signals[:1] + 1e37, signals[:1]]))
    assert result.unusual[:2].all() and result.scores[2] < result.scores[:2].min()
    with pytest.raises(gon.GonError, match="units"):
        model.anomalies(signals - 273)


def test_unseen_shape_scores_high_despite_low_reconstruction_error(trained_model):
    training, test = gon.data.read("mnist-sample:train"), gon.data.read("mnist-sample:test")
    gon.calibrate(trained_model, training.subset(training.labels != 1).take(slice(2000)))
    errors = (trained_model.reconstruct(test) - test.take()).square().sum((1, 2, 3))
    assert roc_auc_score(test.labels == 1, errors) < 0.5
    assert roc_auc_score(test.labels == 1, trained_model.anomalies(test).scores) > 0.75


def test_retakes_do_not_lower_the_threshold(monkeypatch):
    monkeypatch.setattr("gon.api.callbacks.MIN_FINAL_VALUES", 4_000_000)
    training = make_retakes(50, 5)
    groups = _group_near_duplicates(gon.data.read(training)).reshape(50, 5)
    assert (groups == groups[:, :1]).all() and len(np.unique(groups)) == 50
    model = train_small(training, decoder="trunk", grid=4, global_dim=16)
    assert model.anomalies(make_retakes(200, 1)).unusual.float().mean() <= 0.1


def test_score_depends_on_its_input_alone_and_is_stored(parts_run):
    model, images = gon.load(parts_run), make_parts(5, *SIZE)
    gon.save(model, "copy.safetensors")
    batched, single = model.anomalies(images), gon.load("copy.safetensors").anomalies(images[3:4])
    assert_close(single.scores, batched.scores[3:4], atol=1e-3, rtol=0)
    assert_close(single.maps, batched.maps[3:4], atol=1e-3, rtol=0)


def test_maps_have_the_input_sizes_and_gaps_pass(parts_run):
    model = gon.load(parts_run)
    images = [Image.fromarray(to_uint8(make_parts(1, *size))[0]) for size in ((80, 90), (30, 20))]
    assert [values.shape for values in model.anomalies(images).maps] == [(1, 80, 90), (1, 30, 20)]
    incomplete = make_parts(20, *SIZE)
    incomplete[..., 10:14, 10:14] = torch.nan
    result = model.anomalies(incomplete, gaps=True)
    assert result.scores.isfinite().all() and result.unusual.sum() <= 5


@pytest.mark.parametrize("count", [4, 12])
def test_threshold_is_extrapolated_from_too_few_examples(capsys, count):
    model = calibrate_untrained(make_parts(count, 24, 24))
    result = model.anomalies(torch.cat([make_parts(30, 24, 24), torch.zeros(1, 1, 24, 24)]))
    assert f"Too few normal examples ({count})" in capsys.readouterr().err
    assert result.unusual[-1] and result.unusual.sum() <= 3
    gon.calibrate(model, make_parts(40, 24, 24))
    model.anomalies(make_parts(1, 24, 24))
    assert "Too few" not in capsys.readouterr().err


@pytest.mark.parametrize("rate", [0, 1, 5, float("nan")])
def test_false_alarms_is_between_0_and_1(parts_run, rate):
    with pytest.raises(gon.GonError, match="--false-alarms"):
        gon.load(parts_run).anomalies(make_parts(1, *SIZE), rate)


def test_format_1_model_is_calibrated_from_its_run_directory(run_cli):
    shutil.copytree(STORED / "format-1" / "global", "run")
    data = STORED / "format-1" / "data.npz"
    images = np.load(data)["images"][:3]
    np.save("new.npy", np.concatenate([images, 0 * images[:1]]))
    contents = Path("run/model.safetensors").read_bytes()
    assert gon.load("run").anomalies("new.npy").unusual.tolist() == [False] * 3 + [True]
    assert "unusual: " in run_cli("anomalies", "run", "new.npy").splitlines()[0]
    assert Path("run/model.safetensors").read_bytes() == contents

    shutil.copy("run/model.safetensors", "copy.safetensors")
    with pytest.raises(gon.GonError, match=r"gon\.calibrate"):
        gon.load("copy.safetensors").anomalies("new.npy")
    assert (
        len(run_cli("anomalies", "copy.safetensors", "new.npy", "--out", "a.png").splitlines()) == 4
    )
    assert "unusual" in run_cli("anomalies", "copy.safetensors", "new.npy", "--normal", data)


@pytest.mark.parametrize("name", ["global", "levels", "native", "variational"])
def test_format_2_calibration_gives_verdicts_without_its_run_directory(name):
    shutil.copy(STORED / "format-2" / name / "model.safetensors", "old.safetensors")
    model = gon.load("old.safetensors")
    normal = model.read(np.load(STORED / "format-2" / "data.npz")["images"]).take()
    marked, blank = normal[:4].clone(), torch.zeros_like(normal[:1])
    marked[..., 2:6, 2:6] = (marked[..., 2:6, 2:6] < 0.5).float()
    abnormal = torch.cat([blank, blank + 1, torch.rand_like(normal[:4]), marked])
    assert model.anomalies(normal).unusual.float().mean() <= 0.05
    assert model.anomalies(abnormal).unusual.all()
    gon.save(model, "new.safetensors")
    assert_close(
        gon.load("new.safetensors").anomalies(marked).scores, model.anomalies(marked).scores
    )


def test_test_directory_is_graded(run_cli, parts_run, test_directory):
    output = run_cli("anomalies", parts_run, test_directory, "--out", "a.csv")
    *rows, summary, metrics = output.splitlines()
    assert len(rows) == 18 and all("unusual: spot" in row and "hole/" in row for row in rows[:6])
    assert "unusual of 18" in summary and metrics.startswith("AUROC 1.000, caught 1.000")
    assert float(metrics.split("map AUROC ")[1]) > 0.98
    with Path("a.csv").open(newline="", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert list(table[0]) == ["name", "score", "unusual"] and table[-1]["unusual"] == "True"
    scores = gon.load(parts_run).anomalies(test_directory).scores
    np.testing.assert_allclose([float(row["score"]) for row in table], scores, atol=1e-5)


def test_mismatched_masks_are_named(run_cli, parts_run, test_directory):
    save_image("set/ground_truth/hole/0_mask.png", np.zeros((4, 4), np.uint8))
    with pytest.raises(SystemExit, match=r"0_mask\.png is 4x4"):
        run_cli("anomalies", parts_run, test_directory)
    Path("set/ground_truth/hole/0_mask.png").unlink()
    assert "map AUROC" not in run_cli("anomalies", parts_run, test_directory)
    with pytest.raises(SystemExit, match=r"no mask for hole/0\.png"):
        run_cli("anomalies", parts_run, test_directory, "--masks", "set/ground_truth")
    with pytest.raises(SystemExit, match="has good/"):
        run_cli("anomalies", parts_run, "set/test/good", "--masks", "set/ground_truth")


def test_heat_maps_color_only_the_defects(run_cli, parts_run, test_directory):
    def get_colored_fraction(path):
        below_caption = np.asarray(Image.open(path))[40:].astype(int)
        return (np.ptp(below_caption, axis=2) > 100).mean()

    output = run_cli(
        "anomalies", parts_run, "set/test/good", "--false-alarms", 0.001, "--out", "a.png"
    )
    assert output.splitlines()[-1].startswith("None unusual of 12")
    run_cli("anomalies", parts_run, test_directory, "--out", "maps")
    fractions = [*map(get_colored_fraction, sorted(Path("maps").iterdir()))]
    assert len(fractions) == 18 and np.median(fractions[:12]) == 0 < 0.002 < min(fractions[12:])


@pytest.mark.parametrize("size", [(50,), (8, 10, 12)], ids=str)
def test_1d_signals_and_volumes_are_drawn(size):
    signals = make_parts(20, *size)
    ranking, image = gon.jobs.anomalies(calibrate_untrained(signals), signals, 3)
    assert len(ranking) == 20 and min(image.size) > 300
