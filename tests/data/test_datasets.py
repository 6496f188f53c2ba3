import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

import gon
from gon.config import Reading
from gon.data import read
from tests.data.samples import TINY_RUN


class RandomDataset(Dataset):
    def __init__(self, get_random, yields_pil):
        self.get_random, self.yields_pil = get_random, yields_pil

    def __len__(self):
        return 12

    def __getitem__(self, index):
        pixels = np.full((6, 6), int(200 * self.get_random()), np.uint8)
        pixels[index // 2] = 255
        return Image.fromarray(pixels) if self.yields_pil else pixels[None], index % 2


def test_tensor_and_pil_items_with_labels():
    images = torch.rand(6, 3, 5, 7)
    signals = read(TensorDataset(images, torch.arange(6) % 2))
    assert torch.equal(signals.take(), images)
    assert (signals.labels.tolist(), signals.redraw) == ([0, 1] * 3, None)
    signals = read([(Image.new("RGB", (length, length), "red"), "cat") for length in (8, 20)])
    assert signals.take().mean((0, 2, 3)).tolist() == [1, 0, 0]
    assert read([[1.0, 2, 3], [4, 5, 6]]).take().tolist() == [[[1, 2, 3]], [[4, 5, 6]]]
    assert read([(images[0], 3), (images[1], None)]).label_names == ("unlabelled", "3")
    assert read(TensorDataset(images, images)).labels is None


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "must yield"),
        ([torch.zeros(3, 4), torch.zeros(3, 5)], "item 1 .* 3x5, but the first .* 3x4"),
        ([Image.new("L", (4, 4)), torch.zeros(4, 4)], "item 1 .* not a PIL image"),
    ],
)
def test_inconsistent_items_raise(items, message):
    with pytest.raises(gon.GonError, match=message):
        read(items)


def test_dict_items_are_read_by_key():
    images = torch.rand(6, 1, 5, 5)
    items = [{"mask": x > 0.5, "image": x, "id": i, "label": i % 2} for i, x in enumerate(images)]
    assert torch.equal(read(items).take(), images)
    assert read(items).labels.tolist() == [0, 1] * 3
    pairs = [{"before": 0 * image, "after": image} for image in images]
    with pytest.raises(gon.GonError, match=r"key=.*before, after"):
        read(pairs)
    assert torch.equal(read(pairs, Reading(key="after")).take(), images)


@pytest.mark.parametrize(
    ("get_random", "yields_pil"),
    [(lambda: torch.rand(()), False), (random.random, True), (np.random.rand, False)],
    ids=["torch", "python", "numpy"],
)
def test_random_transforms_follow_the_torch_seed(get_random, yields_pil):
    signals, rows = read(RandomDataset(get_random, yields_pil)), np.arange(12)
    batches = []
    for seed in 0, 1, 0:
        torch.manual_seed(seed)
        batches.append(signals.redraw(rows))
    assert torch.equal(batches[0], batches[2]) and not torch.equal(batches[0], batches[1])
    assert torch.equal(batches[1] == 1, signals.take() == 1)


def test_run_with_random_transforms_resumes_exactly():
    def interrupt(report, model):
        if report.step == 20:
            raise KeyboardInterrupt

    dataset, options = RandomDataset(random.random, False), TINY_RUN | {"steps": 24}
    expected = gon.train(dataset, "complete", **options).state_dict()
    with pytest.raises(KeyboardInterrupt):
        gon.train(dataset, "resumed", callback=interrupt, **options)
    actual = gon.train(dataset, "resumed", resume=True).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
