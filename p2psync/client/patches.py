"""`diff` and `apply`: the codec on mappings of tensors, with no swarm."""

import io
from collections.abc import MutableMapping
from typing import get_args

from p2psync.codec.changes import Change
from p2psync.codec.choice import CodecName, check_codec
from p2psync.codec.patchfile import PatchReader, write_patch
from p2psync.errors import MismatchError, UsageError
from p2psync.system.memory import require_memory
from p2psync.tensors import views
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.views import Model, named_tensors
from p2psync.tensors.wrappers import named_as_in
from p2psync.tensors.writing.patch_plan import PatchPlan


def diff(old: Model, new: Model, threads: int = 1, *, codec: CodecName = "small") -> bytes:
    """Return a patch that turns `old` into `new`, bit for bit. Tensors may be added, removed or resized."""
    check_codec(codec, get_args(CodecName))
    patch = io.BytesIO()
    after = TensorSource(named_tensors(new))
    write_patch(TensorSource(named_tensors(old), likely_table=after.table), after, patch, threads, codec)
    return patch.getvalue()


def apply(state: Model, patch: bytes, threads: int = 1) -> None:
    """Turn `state` into the weights that `patch` leads to, in place. On any error `state` is untouched."""
    if not isinstance(patch, bytes | bytearray | memoryview):
        raise UsageError(f"a patch is bytes, not {type(patch).__name__}")
    reader = PatchReader(io.BytesIO(patch))
    given = dict(named_tensors(state))
    old = TensorSource(named_as_in(reader.old_table, given), likely_table=reader.old_table)
    views.check_disjoint(old.tensors, old.table.tensors)
    table = reader.table_made_from(old)
    require_memory(table.size - old.table.size)  # a small patch can describe any amount of zeros
    changes: dict[int, Change] = {}
    reader.replay(old, threads, lambda batch: changes.update(batch.items()))
    plan = PatchPlan(old, reader.old_table, table, changes)
    if plan.added or plan.removed:
        if not isinstance(state, MutableMapping):
            raise MismatchError("the patch adds, removes or resizes tensors, so it needs a dict to work on")
        if list(given) != list(old.tensors):
            raise MismatchError(
                "the patch adds, removes or resizes tensors, so it needs names with no wrapper's prefix"
            )

    def write() -> None:
        plan.write(threads)
        if isinstance(state, MutableMapping):
            for name in plan.removed:
                state.pop(name, None)
            state.update(plan.added)

    try:
        write()
    except (KeyboardInterrupt, SystemExit):
        write()  # no patch would fit a mixture, and every write can be repeated
        raise
