import numpy as np
import torch

import gon
from gon.data import read
from tests.helpers import assert_relative_error, save_image


def test_image_under_two_labels_counts_for_both():
    dark, bright = 0.2 * torch.rand(40, 1, 6, 6), 0.8 + 0.2 * torch.rand(10, 1, 6, 6)
    images = torch.cat([dark, dark, bright, bright])  # the second `bright` is a true duplicate
    model = gon.GON((1, 6, 6), 4, 8, 2, labels=("a", "b"))
    gon.fit_prior(model, read(images).with_labels(["a"] * 40 + ["b"] * 60), "gaussian")
    assert model.prior.frequencies.tolist() == [40, 50]
    expected = model.encode(torch.cat([dark, bright])).mean(0)
    assert_relative_error(model.sample_latents(20_000, 0, label="b").mean(0), expected, 0.03)


def test_image_in_two_label_directories_is_sampled_for_both(tiny_options):
    generator = np.random.default_rng(0)
    dark, bright = (generator.integers(n, n + 40, (40, 8, 8), np.uint8) for n in (20, 190))
    for label, images in {"a": dark, "b": [*dark, *bright[:10]]}.items():
        for index, image in enumerate(images):
            save_image(f"images/{label}/{index}.png", image)
    samples = gon.train("images", "run", prior="gaussian", **tiny_options).sample(200, 0, label="b")
    assert (samples.mean((1, 2, 3)) < 0.5).float().mean() > 0.6
