import pytest
import torch
from torch.testing import assert_close

import gon
from tests.helpers import needs_onnxruntime, randomize_zero_weights


@needs_onnxruntime
@pytest.mark.parametrize(
    "settings",
    [
        {"shape": (1, 9, 7), "grid": 2, "loss": "l1"},
        {"shape": (3, 8, 7), "anchors": 2, "grid": 2, "variational": True},
        {"shape": (1, 300), "anchors": 1, "grid": 4},
        {"shape": (2, 12), "decoder": "conv", "loss": "bce"},
        {"shape": (3, 9, 7), "decoder": "trunk", "grid": 2, "global_dim": 4, "patch": 2},
    ],
    ids=str,
)
def test_onnx_matches_the_model(settings):
    import onnxruntime

    model = gon.GON(**settings, latent_dim=8, width=16, depth=2, centre=0.3, spread=0.8)
    randomize_zero_weights(model)
    images, size = torch.rand(5, *settings["shape"]), [2 * side for side in settings["shape"][1:]]
    paths = gon.export_onnx(model, "onnx", size)
    encoder, decoder = map(onnxruntime.InferenceSession, paths)
    for batch in images, images[:1]:
        (latents,) = encoder.run(None, {"images": batch.numpy()})
        assert_close(latents, model.encode(batch).numpy(), atol=1e-5, rtol=1e-4)
        (decoded,) = decoder.run(None, {"latents": latents})
        assert_close(decoded, model.decode(latents, size).detach().numpy(), atol=1e-5, rtol=1e-4)
    assert not any(b"onnx.py" in path.read_bytes() for path in paths)
