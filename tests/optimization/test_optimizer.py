import copy

import pytest
import torch
from torch import nn

from gon.config import Schedule
from gon.optimization.optimizer import Optimizer


@pytest.mark.parametrize(
    ("muon", "compiled", "decay"), [(False, False, 3), (True, False, 0), (True, True, 3)]
)
def test_optimizer_matches_torch_optim(muon, compiled, decay, skip_inductor):
    actual = nn.Sequential(
        nn.Linear(2, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 40)
    ).double()
    initial, expected = copy.deepcopy(actual), copy.deepcopy(actual)
    matrices = [layer.weight for layer in expected[1:]] if muon else []
    others = [weight for weight in expected.parameters() if not any(weight is m for m in matrices)]
    references = [torch.optim.Adam(others, 0.01, (0.9, 0.99 if muon else 0.999))]
    if muon:
        references.append(
            torch.optim.Muon(matrices, 0.01, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        )
    schedule = Schedule(optimizer="muon" if muon else "adam", weight_decay=decay)
    optimizer = Optimizer(dict(actual.named_parameters()), schedule, None)
    update = torch.compile(optimizer.update, fullgraph=True) if compiled else optimizer.update
    for _ in range(5):
        for weight, reference_weight in zip(actual.parameters(), expected.parameters()):
            weight.grad = reference_weight.grad = torch.randn_like(weight)
        update(
            torch.cat([p.grad.flatten() for p in optimizer.parameters]), torch.tensor(0.01).double()
        )
        for reference in references:
            reference.step()
    for weight, reference_weight, initial_weight in zip(
        actual.parameters(), expected.parameters(), initial.parameters()
    ):
        # torch.optim.Muon computes in bfloat16.
        tolerance = 0.05 if any(reference_weight is m for m in matrices) else 1e-6
        assert (weight - reference_weight).norm() < tolerance * (
            reference_weight - initial_weight
        ).norm()
