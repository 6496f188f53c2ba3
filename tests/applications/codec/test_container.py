import zlib
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gon
from gon.applications.codec import container
from gon.utils.files import FORMAT
from tests.helpers import needs_constriction

fuzz = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)


@pytest.fixture
def blob(codec):
    return codec.compress(torch.rand(1, 3, 20, 12))[0]


def append_checksum(data):
    return data + zlib.crc32(data).to_bytes(4)


def replace_fields(blob, **fields):
    body = msgspec.structs.asdict(container.unpack(blob)) | fields
    return append_checksum(blob[: container.BODY.start] + msgspec.msgpack.encode([*body.values()]))


@needs_constriction
def test_truncations_and_bit_flips_are_rejected(codec, blob):
    flipped = [blob[:n] + bytes([blob[n] ^ 1 << n % 8]) + blob[n + 1 :] for n in range(len(blob))]
    for damaged in (*flipped, *(blob[:n] for n in range(len(blob))), blob + b"\0"):
        with pytest.raises(gon.GonError, match=r"it is (damaged|not a file)"):
            container.unpack(damaged)
    with pytest.raises(gon.GonError, match="blob 1: it is damaged"):
        codec.decompress([blob, flipped[20]])


@needs_constriction
@fuzz
@given(st.data())
def test_edit_with_valid_checksum_raises_or_keeps_latents(codec, blob, data):
    edited = bytearray(blob[:-4])
    index = data.draw(st.integers(0, 24) | st.integers(0, len(edited)))
    edited[index : index + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))

    def decode_latents(file):
        contents = gon.codec.parse_file(codec, file, blob[container.MODEL_ID])
        return [*gon.codec.iter_latents(codec, [contents])]

    try:
        actual = decode_latents(append_checksum(bytes(edited)))
    except gon.GonError:
        return
    np.testing.assert_array_equal(actual, decode_latents(blob))


@fuzz
@given(st.binary(max_size=60))
def test_unpack_rejects_arbitrary_bytes(body):
    prefixes = b"GON", b"GON\x02mine", b"GON\x02mine\x95"
    for data in body, *(append_checksum(prefix + body) for prefix in prefixes):
        with pytest.raises(gon.GonError):
            container.unpack(data)


@given(st.lists(st.text().filter(lambda name: "\0" not in name), min_size=1, max_size=5))
def test_contents_round_trip(names):
    runs, packed_names = [(len(names), (3, 4))], container.pack_names(names)
    contents = container.Contents(runs, 8, "NHWC", packed_names, b"word", {0: b"alpha"})
    actual = container.unpack(container.pack(b"mine", contents))
    assert actual == contents and actual.names == names


@needs_constriction
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"runs": [(1, (2**20, 2**20))]}, "limit"),
        ({"runs": [(2**40, (8, 8))]}, "limit"),
        ({"runs": [(2**20, (2**12, 2**12))]}, "too short"),
        ({"runs": [(1, (20,))]}, "axes"),
        ({"runs": [(1, (0, 4))]}, "damaged"),
        ({"runs": []}, "damaged"),
        ({"packed_names": container.pack_names(["a", "b"])}, "names"),
        ({"packed_names": b"not deflated"}, "damaged"),
        ({"layout": "NL"}, "layout"),
    ],
    ids=str,
)
def test_header_is_checked_before_decoding(codec, blob, fields, message, monkeypatch, tmp_path):
    monkeypatch.delattr("gon.applications.codec.entropy.decode_latents")
    with pytest.raises(gon.GonError, match=message):
        gon.codec.decompress_to(codec, replace_fields(blob, **fields), tmp_path / "out")


@needs_constriction
def test_alpha_of_wrong_size_is_rejected(codec, blob, tmp_path):
    edited = replace_fields(blob, bits=8, alphas={0: zlib.compress(b"short")})
    with pytest.raises(gon.GonError, match="alpha channel"):
        gon.codec.decompress_to(codec, edited, tmp_path / "out")


@needs_constriction
def test_stored_name_stays_inside_output_directory(codec, blob, tmp_path):
    for index, name in enumerate(["../up.png", str(tmp_path / "up.png")]):
        edited = replace_fields(blob, bits=8, packed_names=container.pack_names([name]))
        gon.codec.decompress_to(codec, edited, output_directory := tmp_path / f"out{index}")
        assert len([*output_directory.rglob("up.png")]) == 1 and not (tmp_path / "up.png").exists()


@needs_constriction
def test_newer_format_is_rejected(codec, blob):
    with pytest.raises(gon.GonError, match="upgrade gon"):
        codec.decompress(append_checksum(b"GON" + bytes([FORMAT + 1]) + blob[4:-4]))


@needs_constriction
@pytest.mark.parametrize(
    "name", ["decoder.trunk.input_projection.bias", "bottleneck.rate.output.bias", "spread"]
)
def test_modified_model_is_rejected(codec, blob, name):
    assert gon.codec.is_model_of(codec, blob)
    if name == "spread":
        codec.config = replace(codec.config, spread=2 * codec.config.spread)
    else:
        codec.get_parameter(name).data[0] += 1e-3
    assert not gon.codec.is_model_of(codec, blob)
    with pytest.raises(gon.GonError, match="another model"):
        codec.decompress(blob)
