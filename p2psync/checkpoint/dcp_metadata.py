"""Reading where a torch.distributed.checkpoint folder has its weights, with no torch.

Its metadata is a pickle, which could name any code. Each of torch's own classes for it gets an inert stand-in, and a
pickle that names anything else is refused.
"""

import io
import logging
import math
import pickle
import pickletools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from p2psync.checkpoint.file_access import read_whole
from p2psync.checkpoint.file_names import DCP_METADATA, STATE_KEYS, is_training_state
from p2psync.codec.packing import Count
from p2psync.errors import CheckpointError

logger = logging.getLogger("p2psync.checkpoint")

_COUNTERS = ("step", "global_step", "epoch", "iteration")  # which a flat save has beside the weights
_MAX_METADATA_BYTES = 2_000_000_000
_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
        " TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "pathlib": "PosixPath",  # torch notes the folder as it was given
    "pathlib._local": "PosixPath",
}
_DTYPES = {
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "complex64", "complex128"),
    *("float16", "bfloat16", "float32", "float64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}
_OUTER_KEYS = (*STATE_KEYS, "app")  # the last is from torch's tutorial, which prime-rl follows

_Path = tuple[object, ...]  # the keys that lead to a value in the nested dicts that were saved


class DcpChunk(msgspec.Struct, frozen=True):
    """A box of a tensor, and where a file has it, as the bytes of `torch.save`."""

    starts: tuple[Count, ...]
    shape: tuple[Count, ...]
    file: str
    offset: Count
    length: Count


class DcpTensor(NamedTuple):
    """A tensor that ranks have saved in chunks. `dtype` is torch's name."""

    dtype: str
    shape: tuple[int, ...]
    chunks: list[DcpChunk]


class _RefusedClassError(Exception):
    """The pickle names something that is not torch's metadata."""


class _MetadataUnpickler(pickle.Unpickler):
    """Makes plain records of torch's metadata classes, and runs none of their code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        if (module, name) == ("torch", "Size"):
            return tuple
        if name not in _RECORDS.get(module, "").split():
            raise _RefusedClassError(f"{module}.{name}")
        return _new_record_class()


def _new_record_class() -> Callable[..., object]:
    """Each is new, since a pickle can also set the attributes of a class."""

    class PlainFields:
        """Keeps the state that a pickle gives it."""

        state: Any = None

        def __init__(self, *_: object) -> None:
            pass

        def __setstate__(self, state: object) -> None:
            self.state = state

    return PlainFields


def dcp_weights(folder: Path) -> dict[str, DcpTensor]:
    """Returns the model's tensors by name. Those of an optimizer, and all else that a trainer saves, are left out."""
    path = folder / DCP_METADATA
    if (folder / "common.pt").exists():
        raise CheckpointError(f"{folder} has Megatron's own layout, which no engine loads: save a Hugging Face folder")
    if not path.exists():
        cure = "Wait for the save to end. If each rank wrote metadata of its own, save with use_collectives=True"
        raise CheckpointError(f"{folder} is not finished: it has no {DCP_METADATA}, which torch writes last. {cure}")
    content = read_whole(path, _MAX_METADATA_BYTES)
    try:
        _check_memo(content)
        return _weights_in(_MetadataUnpickler(io.BytesIO(content)).load().state, path)
    except _RefusedClassError as error:
        raise CheckpointError(
            f"{path} names {str(error)[:200]!r}, which is none of torch's metadata classes and could run any code: "
            "save with torch's own planner and writer"
        ) from None
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle raises all kinds
        raise CheckpointError(f"{path} is damaged, or is not torch's ({type(error).__name__})") from error


def _check_memo(content: bytes) -> None:
    """The unpickler makes room for as many objects as the highest number that a pickle gives one."""
    for opcode, number, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(number or 0) > len(content):
            raise ValueError("an object's number is past any that the pickle could need")


def _weights_in(metadata: Mapping[str, Any], path: Path) -> dict[str, DcpTensor]:
    tensors = {key: each.state for key, each in metadata["state_dict_metadata"].items() if each.state}
    nesting = metadata.get("planner_data") or {}
    paths = {tuple(nesting.get(key, [key])): key for key in tensors}
    keys = _model_keys(paths, path)
    left_out = tensors.keys() - keys.values()
    matrices = [key for key in left_out if len(tensors[key]["size"]) > 1 and not is_training_state(key)]
    if matrices:
        logger.warning("%s also has %r, which is outside the model's state and is left out", path.parent, min(matrices))
    places = {
        (index.state["fqn"], index.state.get("offset")): at.state for index, at in metadata["storage_data"].items()
    }
    weights = {}
    for name, key in keys.items():
        shape = msgspec.convert(tensors[key]["size"], tuple[Count, ...])
        boxes = [chunk.state for chunk in tensors[key]["chunks"] if all(chunk.state["sizes"])]
        chunks = [_chunk(box, places[key, box["offsets"]], shape, path) for box in boxes]
        if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
            raise CheckpointError(f"{path} lists only a part of {name!r}: did every rank save?")
        weights[name] = DcpTensor(msgspec.convert(tensors[key]["properties"].state[0], str), shape, chunks)
    return weights


def _chunk(box: Mapping[str, Any], place: Mapping[str, Any], whole: tuple[int, ...], path: Path) -> DcpChunk:
    if place.get("transform_descriptors"):
        raise CheckpointError(f"{path.parent} is compressed or encrypted: save it without _extensions")
    fields = box["offsets"], box["sizes"], place["relative_path"], place["offset"], place["length"]
    chunk = msgspec.convert(dict(zip(DcpChunk.__struct_fields__, fields, strict=True)), DcpChunk)
    if "/" in chunk.file:
        raise CheckpointError(f"{path} names the file {chunk.file!r}, which is not in its folder")
    if any(start + size > limit for start, size, limit in zip(chunk.starts, chunk.shape, whole, strict=True)):
        raise ValueError("a chunk lies outside its tensor")
    return chunk


def _model_keys(keys: dict[_Path, str], path: Path) -> dict[str, str]:
    """Finds the dict that is the model's state, and maps each of its names to the metadata's key for that tensor."""
    while inner := [key for key in _OUTER_KEYS if any(len(own) > 1 and own[0] == key for own in keys)]:
        if len(inner) > 1:
            raise CheckpointError(f"{path.parent} has weights under both {inner[0]!r} and {inner[1]!r}")
        keys = {own[1:]: key for own, key in keys.items() if len(own) > 1 and own[0] == inner[0]}
    names = {str(own[0]): key for own, key in keys.items() if len(own) == 1}
    names = {name: key for name, key in names.items() if not is_training_state(name.partition(".")[0])}
    names = {name: key for name, key in names.items() if name not in _COUNTERS}
    if not names:
        found = ", ".join(sorted({repr(own[0]) for own in keys})[:5]) or "no tensors"
        raise CheckpointError(f"{path.parent} has no weights under 'model', but only {found}: save them under that key")
    return names
