"""`diff`: the patch between two models or mappings of tensors, with no swarm."""

import io
from typing import get_args

from p2psync.codec.batch_encoding import EncodeOptions
from p2psync.codec.choice import CodecName, check_codec
from p2psync.codec.patchfile import PatchWriter, write_patch
from p2psync.codec.pool import check_threads
from p2psync.tensors import device
from p2psync.tensors.comparing.differences import DeviceDifferences
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.views import Model, named_tensors


def diff(old: Model, new: Model, threads: int = 1, *, codec: CodecName = "small") -> bytes:
    """Return a patch that turns `old` into `new`, bit for bit. Tensors may be added, removed or resized."""
    check_codec(codec, get_args(CodecName))
    patch = io.BytesIO()
    after = TensorSource(named_tensors(new), copies_devices=False)
    before = TensorSource(named_tensors(old), likely_table=after.table, copies_devices=False)
    if not (before.described.is_on_device.any() or after.described.is_on_device.any()):
        write_patch(before, after, patch, threads, codec)
        return patch.getvalue()
    differences = DeviceDifferences(before, after, check_threads(threads), EncodeOptions(is_fast=codec == "fast"))
    with device.needing_memory("compare the weights"):
        differences.encode()
    writer = PatchWriter(before.table, after.table, patch)
    writer.add(differences.frames, differences.digests)
    writer.finish()
    return patch.getvalue()
