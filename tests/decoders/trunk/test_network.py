import torch

import gon
from gon.decoders.trunk.network import SirenHead
from tests.helpers import assert_relative_error


def test_head_matches_pointwise_siren():
    head = SirenHead((2, 3), channels=2, width=5, frequency=4).double()
    torch.nn.init.normal_(head.to_amplitude.weight)
    features = torch.randn(4, 5).double()
    phases = gon.coordinate_grid((2, 3), dtype=torch.float64) @ (40 * head.from_offset)
    amplitudes = 0.5 * head.to_amplitude(phases.sin()).view(6, 2, 5)
    phases = (phases + head.to_phase(phases.sin()))[:, None]
    sines = (head.from_features(features)[:, None, None] + phases).sin()
    assert_relative_error(head(features), (amplitudes * sines).sum(3).flatten(1))
