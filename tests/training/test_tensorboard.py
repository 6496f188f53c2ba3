from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import TIMEOUT_SECONDS, start_python, start_training, wait_for_success


def test_run_logs_scalars_images_hparams_and_embedding(digits_run):
    events = EventAccumulator(str(digits_run)).Reload()
    tags = events.Tags()
    assert {
        "train/loss",
        "train/learning_rate",
        "train/images_per_second",
        "train/gradient_norm",
    } < set(tags["scalars"])
    assert {"validation/loss", "validation/psnr", "validation/latent_norm"} < set(tags["scalars"])
    assert (set(tags["images"]), tags["histograms"]) == (
        {"reconstructions", "interpolations", "samples"},
        ["latents"],
    )
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")
    assert len(next(digits_run.rglob("metadata.tsv")).read_text().split()) == 300
    assert next(digits_run.rglob("sprite.png")).stat().st_size


def test_tensorflow_is_never_imported():
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was loaded')")
    assert "Saved run" in wait_for_success(start_training("--out", "run", "--steps", 2))
    probe = start_python("-c", "import torch.utils.tensorboard")
    assert "TensorFlow was loaded" in probe.communicate(timeout=TIMEOUT_SECONDS)[1]
