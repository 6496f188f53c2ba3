import sys

import pytest
import torch

import gon
from gon.utils.errors import require_extra, translate_memory_errors


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ((3, 14, 0), r'needs the codec extra.*pip install "\.\[codec\]"'),
        ((3, 15, 0), r"constriction, which has no build for Python 3\.15; use Python 3\.14"),
    ],
)
def test_missing_constriction_error_names_cause(monkeypatch, version, message):
    with monkeypatch.context() as patch, pytest.raises(gon.GonError, match=message):
        patch.setattr(sys, "version_info", version)
        with require_extra("codec"):
            raise ModuleNotFoundError(name="constriction")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried"), "out of memory"),
        (MemoryError(), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "out of GPU memory"),
    ],
    ids=["posix", "windows", "python", "cuda"],
)
def test_allocation_failure_names_options_to_lower(error, expected):
    with pytest.raises(gon.GonError) as raised, translate_memory_errors("--size"):
        raise error
    assert str(raised.value) == f"{expected}; lower --size"


def test_other_runtime_errors_propagate():
    with pytest.raises(RuntimeError, match="shape mismatch"), translate_memory_errors("--size"):
        raise RuntimeError("shape mismatch")
