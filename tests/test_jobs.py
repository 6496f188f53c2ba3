import numpy as np
import torch
from torch.testing import assert_close

import gon
from gon.outputs.writing import save_encoded
from gon.storage.latents import LatentFile
from tests.helpers import save_image


def test_encode_set_returns_each_error():
    model, images = gon.GON((1, 6, 6), 4, 8, 2), torch.rand(5, 1, 6, 6)
    arrays = gon.jobs.encode_set(model, images)
    assert arrays.keys() == {"latents", "names", "errors"}
    assert_close(arrays["latents"], model.encode(images).numpy())
    expected = (model.reconstruct(images) - images).square().sum((1, 2, 3))
    assert_close(arrays["errors"], expected.numpy())


def test_native_latents_keep_their_sizes_in_a_file(tmp_path):
    model = gon.GON((1, 8, 8), 8, 8, 2, decoder="trunk", grid=2, patch=2, native=True)
    for index, size in enumerate(sizes := [(8, 12), (8, 12), (16, 7)]):
        save_image(
            f"set/{index}.png", np.random.default_rng(index).integers(0, 256, size, np.uint8)
        )
    for name in "z.npz", "z.csv":
        save_encoded(tmp_path / name, gon.jobs.encode_set(model, "set"), model)
        chunks, actual_sizes = LatentFile(name).get_chunks(model)
        assert actual_sizes == sizes
        assert_close([chunk[0] for chunk in chunks], model.encode("set"), atol=0, rtol=0)


def test_latent_map_separates_clusters():
    latents = torch.randn(24, 4) + 20 * (torch.arange(24) % 2)[:, None]
    positions = gon.jobs.latent_map(gon.GON((1, 8), 4, 8, 2), latents)
    nearest = torch.cdist(positions, positions).fill_diagonal_(9).argmin(1)
    assert (nearest % 2).tolist() == [0, 1] * 12
    assert tuple(map(float, positions.aminmax())) == (0, 1)
