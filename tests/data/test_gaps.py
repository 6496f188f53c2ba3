from math import nan

import torch
from torch.testing import assert_close

from gon.data.gaps import fill_smoothly, resample_with_gaps


def test_resampling_does_not_widen_gaps():
    signals = torch.tensor([[[1, nan, nan, nan, 2, 4]]])
    assert_close(resample_with_gaps(signals, (3,)), torch.tensor([[[1, nan, 3]]]), equal_nan=True)
    assert torch.equal(resample_with_gaps(signals, (12,)).isnan()[..., ::2], signals.isnan())


def test_fill_keeps_observed_values_and_interpolates_between_them():
    signals = torch.tensor([[[1, 1, nan, nan, nan, nan, 3, 3]]])
    filled = fill_smoothly(signals, ~signals.isnan())[0, 0]
    assert filled[[0, 1, 6, 7]].tolist() == [1, 1, 3, 3]
    assert (filled.diff()[1:-1] > 0).all()
