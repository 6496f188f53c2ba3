import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gon.data.framing import crop_or_pad, resolve_size


@given(st.integers(1, 9), st.integers(1, 9))
def test_padding_and_cropping_stay_aligned(length, other_length):
    signal = torch.rand(1, 1, length)
    restored = crop_or_pad(crop_or_pad(signal, [other_length]), [length])
    is_retained = ~restored.isnan()
    assert torch.equal(restored[is_retained], signal[is_retained])
    assert is_retained.sum() == min(length, other_length)


@pytest.mark.parametrize(
    ("size", "expected"), [(None, (112, 56)), (56, (56, 28)), ((30, 40), (30, 40)), (1, (1, 1))]
)
def test_one_number_is_the_longest_axis(size, expected):
    assert resolve_size(size, (112, 56)) == expected
