"""msgpack with a schema: what comes out of `unpack` has been checked field by field."""

from typing import Annotated, Any, TypeVar

import msgpack
import msgspec

from p2psync.errors import FormatError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

_SKIPPER = msgspec.msgpack.Decoder(msgspec.Raw)


class Packed(msgspec.Struct, array_like=True, frozen=True):
    """A record that travels as an array of its fields. Readers ignore extra ones at the end, so only ever append."""


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))
    return packed


def unpack(data: bytes | memoryview | msgspec.Raw, schema: type[T], what: str) -> T:
    """Decodes a value of the schema, or raises a `FormatError` that calls the data `what`.

    It builds only what the schema has a place for, so junk is refused before it takes any memory.
    """
    _check_whole(data, what)
    try:
        return msgspec.msgpack.decode(data, type=schema)
    except msgspec.ValidationError as error:
        raise FormatError(f"{what} is malformed: {error}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FormatError(f"{what} is damaged: it is not valid msgpack") from error


def unpack_untyped(data: bytes | memoryview, what: str) -> Any:
    _check_whole(data, what)
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise FormatError(f"{what} is damaged: it is not valid msgpack") from error


def _check_whole(data: bytes | memoryview | msgspec.Raw, what: str) -> None:
    """Checks that the data is complete, without building any of it.

    Decoders set memory aside for an array's stated length. Nested, a megabyte of such claims comes to gigabytes.
    """
    try:
        _SKIPPER.decode(data)
    except (RecursionError, msgspec.DecodeError) as error:
        raise FormatError(f"{what} is damaged: it is not valid msgpack") from error


def conform(value: object, schema: type[T], what: str) -> T:
    """Checks an already decoded value against a schema, and converts it."""
    try:
        return msgspec.convert(value, schema, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise FormatError(f"{what} is malformed: {error}") from error


def check_format(found: int, supported: int, what: str) -> None:
    if found > supported:
        raise FormatError(f"{what} has format {found}, and this p2psync reads up to {supported}: upgrade p2psync")
    if found < 1:
        raise FormatError(f"{what} is damaged: there is no format {found}")
