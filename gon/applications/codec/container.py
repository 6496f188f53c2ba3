"""The .gon file: "GON", the format, the model's id, a MessagePack body, and a CRC-32."""

import zlib
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from gon.utils.errors import GonError, check_size
from gon.utils.files import FORMAT, check_format

MAGIC, MODEL_ID, BODY = b"GON", slice(4, 8), slice(8, -4)
MAX_SIGNAL_COUNT, MAX_NAME_BYTES = 2**24, 2**28
Positive = Annotated[int, msgspec.Meta(ge=1)]
Size = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=3)]


class Contents(msgspec.Struct, array_like=True):
    """The body of a file."""

    runs: Annotated[list[tuple[Positive, Size]], msgspec.Meta(min_length=1)]  # (count, size)
    bits: Literal[8, 16, 32] | None  # of images
    layout: Annotated[str, msgspec.Meta(pattern="^.{1,5}$")] | None  # of an array
    packed_names: bytes
    stream: bytes
    alphas: dict[int, bytes] = msgspec.field(default_factory=dict)  # deflated uint8, by signal

    def __post_init__(self) -> None:
        if len(self) > MAX_SIGNAL_COUNT:
            raise GonError(f"{len(self):,} signals exceed a file's limit of {MAX_SIGNAL_COUNT:,}")
        for _, size in self.runs:
            check_size(size)

    def __len__(self) -> int:
        return sum(count for count, _ in self.runs)

    @property
    def names(self) -> list[str]:
        if not self.packed_names:
            return [f"{index:05}" for index in range(len(self))]
        text = inflate(self.packed_names, MAX_NAME_BYTES)
        if text.count(0) + 1 != len(self):
            raise GonError(f"it is damaged: it does not have {len(self):,} names")
        return text.decode(errors="replace").split("\0")

    def iter_sizes(self) -> Iterator[tuple[int, ...]]:
        return (size for count, size in self.runs for _ in range(count))


def pack_names(names: list[str]) -> bytes:
    text = "\0".join(name.replace("\0", " ") for name in names).encode(errors="replace")
    if len(text) > MAX_NAME_BYTES:
        raise GonError(f"the names exceed a file's limit of {MAX_NAME_BYTES:,} bytes")
    return zlib.compress(text) if names else b""


def inflate(data: bytes, max_length: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, max_length)
    except zlib.error as error:
        raise GonError(f"it is damaged: {error}") from None


def pack(model_id: bytes, contents: Contents) -> bytes:
    fields = msgspec.structs.astuple(contents)[: None if contents.alphas else -1]
    data = MAGIC + bytes([FORMAT]) + model_id + msgspec.msgpack.encode(fields)
    return data + zlib.crc32(data).to_bytes(4)


def unpack(data: bytes) -> Contents:
    """Parse any bytes without a model, or raise `GonError`."""
    if not data.startswith(MAGIC):
        raise GonError("it is not a file that gon compressed")
    if zlib.crc32(data[: BODY.stop]).to_bytes(4) != data[BODY.stop :]:
        raise GonError("it is damaged: its checksum does not match")
    check_format(data[len(MAGIC)])
    try:
        return msgspec.msgpack.decode(data[BODY], type=Contents)
    except (ValueError, msgspec.DecodeError) as error:
        raise GonError(f"it is damaged: {error}") from None
