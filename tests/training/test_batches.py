import torch

import gon
from gon.config import Recipe
from gon.training.batches import augment, crop_randomly, sample_masks


def test_crops_and_flips_preserve_adjacency():
    crops = crop_randomly(
        torch.arange(60).view(1, 1, 6, 10).expand(300, -1, -1, -1), (4, 5), 0, flip=True
    )
    assert (crops.diff(dim=2) == 10).all()
    assert {tuple(crop.diff().unique().tolist()) for crop in crops} == {(1,), (-1,)}
    assert (crops.min(), crops.max()) == (0, 59)


def test_masks_hide_from_none_to_most_values():
    observed_fractions = sample_masks(torch.zeros(600, 3, 16, 16)).float().mean((1, 2, 3))
    assert 0.25 < (observed_fractions == 1).float().mean() < 0.45
    assert (observed_fractions < 0.3).any()


def test_only_shift_fraction_of_batch_is_shifted():
    images = torch.rand(40, 1, 6, 6)
    batch = augment(gon.GON((1, 6, 6)), images, Recipe(shift=2, shift_fraction=0.25))
    is_shifted = (batch.images != images).flatten(1).any(1)
    assert is_shifted[:10].sum() >= 7 and not is_shifted[10:].any()
