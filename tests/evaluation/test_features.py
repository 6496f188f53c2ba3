import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gon
from gon.evaluation.features import load_dino


class FakeDino(nn.Linear):
    @classmethod
    def from_pretrained(cls, name, **options):
        torch.manual_seed(0)
        return cls(3, 5)

    def forward(self, pixels):
        return SimpleNamespace(pooler_output=super().forward(pixels.mean((2, 3))))


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_dino_features_are_float32_on_any_cpu(has_bfloat16, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(Dinov2Model=FakeDino))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    colors, features = torch.rand(4, 3), load_dino(gon.GON((3, 8, 8)).config, torch.device("cpu"))
    actual = features.extract(colors[..., None, None].expand(-1, -1, 8, 8))
    normalized = (colors - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    assert_close(actual, FakeDino.from_pretrained("")(normalized[..., None, None]).pooler_output)
