import torch

import gon
from gon.storage.runs import HeldOut


def test_validation_examples_are_never_trained_on(tiny_options, monkeypatch):
    signals, trained_values = torch.arange(100.0).view(-1, 1).expand(-1, 4), set()
    monkeypatch.setattr(
        "gon.training.batches.crop_randomly",
        lambda x, *_: trained_values.update(x.flatten().tolist()) or x,
    )
    gon.train(signals, "run", **tiny_options | {"steps": 150})
    held_out = set(HeldOut.load("run").signals.take().flatten().tolist())
    assert (len(held_out), len(trained_values), held_out & trained_values) == (10, 90, set())
