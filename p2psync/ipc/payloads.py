"""Requests, exchanges and their answers, as the bytes that a call carries."""

from typing import TypeVar

import msgspec
import zstandard

from p2psync.codec.compression import decompress
from p2psync.codec.packing import unpack
from p2psync.errors import FormatError, UsageError
from p2psync.protocol.call_records import MAX_PAYLOAD_BYTES
from p2psync.protocol.exchanges import BUNDLE_BYTES, Exchange, News
from p2psync.protocol.rollouts import Reply, Request

T = TypeVar("T")

_MAX_PLAIN_BYTES = 64 << 20
_ROOM_BYTES = 1 << 16  # for what else an exchange or its news has


class _AnyCall(msgspec.Struct):
    """The one field that tells an exchange from a request."""

    session: bytes | None = None


def encode(payload: Request | Reply | Exchange | News) -> bytes:
    return _compressed(msgspec.msgpack.encode(payload), 0)


def for_bundling(item: Request | Reply) -> msgspec.Raw:
    """Encodes an item for an exchange or its news. Raises `UsageError` if it would not fit even alone."""
    plain = msgspec.msgpack.encode(item)
    if len(plain) > BUNDLE_BYTES:
        _compressed(plain, _ROOM_BYTES)
    return msgspec.Raw(plain)


def decode(payload: bytes, schema: type[T]) -> T:
    return unbundled(_decompressed(payload), schema)


def decode_call(payload: bytes) -> Request | Exchange:
    plain = _decompressed(payload)
    return unbundled(plain, Request) if unbundled(plain, _AnyCall).session is None else unbundled(plain, Exchange)


def unbundled(plain: bytes | msgspec.Raw, schema: type[T]) -> T:
    try:
        return unpack(plain, schema, "a message about rollouts")
    except FormatError as error:
        raise FormatError(f"{error}. If it comes from a newer release, upgrade p2psync here") from error


def _compressed(plain: bytes, room: int) -> bytes:
    packed = zstandard.compress(plain, 1)  # the samples of a prompt each repeat it
    if len(plain) + room > _MAX_PLAIN_BYTES or len(packed) + room > MAX_PAYLOAD_BYTES:
        raise UsageError(f"a batch of rollouts takes {len(plain):,} bytes, which is too many: lower batch_size or n")
    return packed


def _decompressed(payload: bytes) -> bytes:
    return decompress(payload, 0, _MAX_PLAIN_BYTES, "a message about rollouts")
