"""Requests for rollouts and their replies, as the bytes that a call carries."""

from typing import TypeVar

import msgspec
import zstandard

from p2psync.codec.compression import decompress
from p2psync.codec.packing import unpack
from p2psync.errors import FormatError, UsageError
from p2psync.protocol.call_records import MAX_PAYLOAD_BYTES
from p2psync.protocol.rollouts import Reply, Request

T = TypeVar("T")

_MAX_PLAIN_BYTES = 64 << 20


def encode(payload: Request | Reply) -> bytes:
    plain = msgspec.msgpack.encode(payload)
    packed = zstandard.compress(plain, 1)  # the samples of a prompt each repeat it
    if len(plain) > _MAX_PLAIN_BYTES or len(packed) > MAX_PAYLOAD_BYTES:
        raise UsageError(f"a batch of rollouts takes {len(plain):,} bytes, which is too many: lower batch_size or n")
    return packed


def decode(payload: bytes, schema: type[T]) -> T:
    what = f"a {schema.__name__.lower()} for rollouts"
    plain = decompress(payload, 0, _MAX_PLAIN_BYTES, what)
    try:
        return unpack(plain, schema, what)
    except FormatError as error:
        raise FormatError(f"{error}. If it comes from a newer release, upgrade p2psync here") from error
