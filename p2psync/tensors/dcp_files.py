"""Reading the weights of a torch.distributed.checkpoint folder, a tensor at a time."""

import io
import threading
from functools import partial
from pathlib import Path

import numpy as np
import torch

from p2psync.bounded import BoundedDict
from p2psync.checkpoint.dcp_metadata import DcpChunk, dcp_weights
from p2psync.checkpoint.reader import CheckpointShard, SavedTensor, WeightFile
from p2psync.codec.dtypes import BITS, Array
from p2psync.codec.table import Entry
from p2psync.errors import CheckpointError
from p2psync.tensors import views
from p2psync.tensors.sharding.regions import Region, runs_of

_TENSORS_KEPT = 3  # a layer's experts are read from two tensors in turn, and threads read ahead
_READ_BYTES = 64 << 20


def open_dcp(metadata: WeightFile) -> CheckpointShard:
    """Opens the folder that this file describes. Its tensors can then be read by segment."""
    folder = metadata.path.parent
    weights = dcp_weights(folder)
    reader = _ChunkReader(metadata, {chunk.file for tensor in weights.values() for chunk in tensor.chunks})
    tensors = []
    for name, (dtype, shape, chunks) in weights.items():
        if dtype == "complex128":
            raise CheckpointError(f"{folder} has {name!r} in {dtype}, which safetensors cannot hold")
        entry = Entry(name, views.code_of(getattr(torch, dtype)), shape)
        reader.check_present(chunks)
        tensors.append(SavedTensor(entry, partial(reader.read, entry, chunks)))
    metadata.check_unchanged()
    return CheckpointShard(tensors, {})


class _ChunkReader:
    """Holds a folder's files open, and keeps the chunks of the last few tensors that were read. Any thread may read."""

    def __init__(self, metadata: WeightFile, names: set[str]) -> None:
        self._metadata = metadata
        self._files = {name: WeightFile(Path(metadata.path.parent, name)) for name in names}
        self._loaded: BoundedDict[str, dict[DcpChunk, Array]] = BoundedDict(_TENSORS_KEPT)
        self._lock = threading.Lock()

    def check_present(self, chunks: list[DcpChunk]) -> None:
        for chunk in chunks:
            if chunk.offset + chunk.length > self._files[chunk.file].raw.size:
                raise CheckpointError(f"{self._files[chunk.file].path} is truncated, or is of another save")

    def read(self, entry: Entry, chunks: list[DcpChunk], start: int, size: int) -> Array:
        content = np.zeros(size, np.uint8)
        for chunk in chunks:
            ranges = tuple(((first, first + count),) for first, count in zip(chunk.starts, chunk.shape, strict=True))
            runs = runs_of(Region(entry.shape, BITS[entry.dtype] // 8, ranges))
            held = runs.within(start, start + size)
            if held.start < held.stop:
                runs.put(self._content_of(entry, chunk)[held], content, start)
        return content

    def _content_of(self, entry: Entry, chunk: DcpChunk) -> Array:
        with self._lock:
            loaded = self._loaded.pop(entry.name, {})
            self._loaded[entry.name] = loaded
            if chunk not in loaded:
                loaded[chunk] = views.bytes_of(self._load(entry, chunk))
            return loaded[chunk]

    def _load(self, entry: Entry, chunk: DcpChunk) -> torch.Tensor:
        file = self._files[chunk.file]
        saved = io.BytesIO()
        for start in range(0, chunk.length, _READ_BYTES):
            saved.write(file.read(chunk.offset, start, min(_READ_BYTES, chunk.length - start)).data)
        self._metadata.check_unchanged()
        saved.seek(0)
        try:
            tensor: torch.Tensor = torch.load(saved, map_location="cpu", weights_only=True, mmap=False)
            found = views.entry_for(entry.name, tensor)
        except Exception as error:  # torch raises all kinds, with pages of advice to turn the safety off
            raise CheckpointError(f"{file.path} is damaged, or has no plain tensor for {entry.name!r}") from error
        if (found.dtype, found.shape) != (entry.dtype, chunk.shape):
            raise CheckpointError(f"{file.path} does not match its metadata in {entry.name!r}: are they of two saves?")
        return tensor
