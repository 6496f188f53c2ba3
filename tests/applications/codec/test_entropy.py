import hashlib
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from torch.nn.functional import pad

import gon
from gon.applications.codec import entropy
from tests.helpers import ROOT, TIMEOUT_SECONDS, needs_constriction

STORED = [
    ROOT / f"tests/stored/format-2/codec-{name}" for name in ("pictures", "curves", "volumes")
]
# Prints a hash of the latents of each stored file.
DECODE_SCRIPT = """
import hashlib, pathlib, sys, gon
for directory in map(pathlib.Path, sys.argv[1:]):
    contents = gon.codec.container.unpack((directory / "set.gon").read_bytes())
    latents = gon.codec.iter_latents(gon.load(directory), [contents])
    print(hashlib.sha256(b"".join(map(bytes, latents))).hexdigest())
"""


def make_rate_model(cell_dim, axis_count, max_weight=0.3, width=24):
    torch.manual_seed(cell_dim)
    model = entropy.RateModel(cell_dim, axis_count, width).requires_grad_(False)
    for weight in model.parameters():
        weight.uniform_(-max_weight, max_weight)
    model.neighbor_gain[0] = 1
    return model


def predict_all_groups(fixed_point, cells):
    neighbors = entropy.stack_causal_neighbors(pad(cells, [0, 1], value=1)).flatten(0, -3).numpy()
    state = fixed_point.compute_context(neighbors[..., :-1], neighbors[..., -1] > 0)
    group_count = len(fixed_point.bounds) - 1
    return fixed_point.predict(state, cells.flatten(0, -2).numpy(), 0, group_count), state


@pytest.mark.parametrize("grid", [(9,), (4, 5), (3, 3, 4)], ids=str)
def test_fixed_point_model_matches_float_model(grid):
    model, cells = make_rate_model(20, len(grid), 0.1), (3 * torch.randn(2, *grid, 20)).round()
    outputs, _ = predict_all_groups(entropy.FixedPointRateModel(model), cells)
    for actual, expected in zip(outputs, model.double()(cells.double()), strict=True):
        np.testing.assert_allclose(actual, expected.flatten(0, -2), atol=0.03)


def test_prediction_is_causal():
    model, cells = make_rate_model(12, 2).double(), torch.rand(1, 3, 3, 12).double() + 1
    jacobian = torch.autograd.functional.jacobian(lambda x: sum(model(x)), cells).view(108, 108)
    assert jacobian.tril(-1).any() and not jacobian.triu().any()


@pytest.mark.parametrize(("max_weight", "magnitude"), [(0.1, 3), (1e6, 1e30)])
def test_fixed_point_products_equal_integer_arithmetic(max_weight, magnitude):
    """Exact sums do not depend on the order of their terms, which differs between machines."""
    products = []

    class CheckedWeight(np.ndarray):
        def __rmatmul__(self, inputs):
            weight, to_int = np.asarray(self), np.vectorize(int, otypes=[object])
            expected = to_int(inputs) @ to_int(weight / entropy.WEIGHT_STEP)
            assert (inputs @ weight / entropy.WEIGHT_STEP == expected).all()
            # Even the largest layer that a codec may have stays within float64's integers.
            largest_term = abs(inputs).max() * abs(weight).max() / entropy.WEIGHT_STEP
            assert 2**15 * largest_term <= 2**53
            products.append(expected)
            return inputs @ weight

    model = entropy.FixedPointRateModel(make_rate_model(12, 2, max_weight))
    model.neighbor_weight = model.neighbor_weight.view(CheckedWeight)
    model.cell_weight = model.cell_weight.view(CheckedWeight)
    model.weights = [weight.view(CheckedWeight) for weight in model.weights]
    predict_all_groups(model, (magnitude * torch.randn(1, 3, 3, 12)).round())
    assert len(products) == 5 and all(product.any() for product in products)


def test_tables_match_logistic_mixture():
    generator = np.random.default_rng(0)
    bounds = (-9, 9), (-2, 4), (-7, 3)
    means, log_scales, tail_logits = (generator.uniform(*pair, (200, 1)) for pair in bounds)
    starts, widths, rows = entropy.compute_bins(means, log_scales, tail_logits)
    edges = starts - 0.5 + widths * np.arange(-entropy.BIN_RADIUS, entropy.BIN_RADIUS + 2)
    edges = (edges - means) / np.exp(log_scales)
    narrow, wide = np.diff(expit(edges)), np.diff(expit(edges / entropy.TAIL_WIDTH))
    expected = narrow + expit(tail_logits) * (wide - narrow) + 1e-12
    counts = entropy.get_tables()[rows[:, 0]]
    assert (counts == counts.round()).all() and counts.sum(1).max() < 2**24
    divergences = (expected * np.log2(expected * entropy.TOTAL_COUNT / counts[:, :-1])).sum(1)
    assert divergences.max() < 0.02


@needs_constriction
@given(
    st.integers(1, 3).flatmap(
        lambda count: st.lists(st.tuples(*[st.integers(1, 5)] * count), min_size=1, max_size=4)
    ),
    st.sampled_from([1, 2, 7]),
    st.sampled_from([0, 0.5, 3, 300, 1e7, 1e37]),
    st.sampled_from([0.05, 1.0, 50.0]),
)
def test_latents_round_trip(grids, cell_dim, magnitude, max_weight):
    model, generator = (
        make_rate_model(cell_dim, len(grids[0]), max_weight),
        np.random.default_rng(0),
    )
    latents = [generator.normal(0, magnitude, math.prod(grid) * cell_dim) for grid in grids]
    latents = [np.rint(latent).astype("f4") for latent in latents]
    for stream_count in 1, len(grids):
        streams = entropy.encode_latents(model, grids, iter(latents), stream_count)
        np.testing.assert_equal([*entropy.decode_latents(model, grids, streams)], latents)
    for grid, latent, stream in zip(grids, latents, streams, strict=True):
        assert entropy.encode_latents(model, [grid], iter([latent]), 1) == [stream]


@needs_constriction
@pytest.mark.parametrize("stream_count", [1, 4])
def test_bytes_are_independent_of_chunk_size(monkeypatch, stream_count):
    monkeypatch.setattr(entropy, "BLOCK_CELLS", 400)
    monkeypatch.setattr(entropy, "SEGMENT_CELLS", 32)
    model, grids = make_rate_model(5, 1), [(600,), (3,), (300,), (300,)]
    latents = [np.rint(np.random.default_rng(0).normal(0, 3, 5 * n)).astype("f4") for (n,) in grids]
    streams = entropy.encode_latents(model, grids, iter(latents), stream_count)
    monkeypatch.setattr(entropy, "CHUNK_VALUES", 5)
    assert entropy.encode_latents(model, grids, iter(latents), stream_count) == streams
    np.testing.assert_equal([*entropy.decode_latents(model, grids, streams)], latents)


def check_stored_bitstream(directory, device):
    model, expected = gon.load(directory, device), np.load(directory / "expected.npz")
    contents = gon.codec.container.unpack(blob := (directory / "set.gon").read_bytes())
    latents = [*gon.codec.iter_latents(model, [contents])]
    np.testing.assert_array_equal(np.concatenate(latents), expected["latents"])
    last_signal = model.decompress(blob)[-1][..., :64].cpu()
    np.testing.assert_allclose(last_signal, expected["last"], atol=2e-3)
    grids = [model.resolution.get_layout(size).grid for size in contents.iter_sizes()]
    streams = entropy.encode_latents(model.bottleneck.rate, grids, iter(latents), 1)
    assert streams == [contents.stream]
    repacked = gon.codec.container.pack(gon.codec.compute_model_id(model), contents)
    assert repacked[4:-4] == blob[4:-4]  # all but the format and the checksum


@needs_constriction
@pytest.mark.parametrize("directory", STORED, ids=lambda path: path.name)
def test_stored_bitstream_round_trips(directory):
    check_stored_bitstream(directory, "cpu")


@needs_constriction
@pytest.mark.parametrize("directory", STORED, ids=lambda path: path.name)
def test_stored_bitstream_round_trips_on_gpu(gpu, directory):
    check_stored_bitstream(directory, "cuda")


@needs_constriction
def test_stored_bitstreams_are_independent_of_instruction_set_and_threads(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    features = np._core._multiarray_umath.__cpu_dispatch__
    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", " ".join(features))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    command = [sys.executable, "-c", DECODE_SCRIPT, *STORED]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=TIMEOUT_SECONDS)
    latents = [np.load(directory / "expected.npz")["latents"] + 0 for directory in STORED]
    assert output.split() == [hashlib.sha256(x.astype("f4")).hexdigest() for x in latents]
