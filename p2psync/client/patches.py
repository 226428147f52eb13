"""`apply`: writing a patch into a model or a mapping of tensors, with no swarm."""

import io
from collections.abc import Mapping, MutableMapping
from typing import Any

from p2psync.codec.change_batch import ChangeBatch
from p2psync.codec.patchfile import PatchReader
from p2psync.errors import MismatchError, UsageError
from p2psync.system.memory import require_memory
from p2psync.tensors import device
from p2psync.tensors.huggingface.saved_names import names_for_model
from p2psync.tensors.rearranging.storing import Rearranger
from p2psync.tensors.tensor_source import TensorSource
from p2psync.tensors.views import Model, named_tensors
from p2psync.tensors.wrappers import named_as_in, unwrapped
from p2psync.tensors.writing.live_checks import check_disjoint
from p2psync.tensors.writing.patch_plan import PatchPlan
from p2psync.tensors.writing.slab_source import readable


def apply(state: Model, patch: bytes, threads: int = 1) -> None:
    """Turn `state` into the weights that `patch` leads to, in place. On any error `state` is untouched."""
    if not isinstance(patch, bytes | bytearray | memoryview):
        raise UsageError(f"a patch is bytes, not {type(patch).__name__}")
    reader = PatchReader(io.BytesIO(patch))
    given = dict(named_tensors(state))
    if not isinstance(state, Mapping) and not all(map(reader.old_table.tensor, given)):
        saved = _as_saved(state, given)
        given = saved if saved.keys() >= reader.old_table.tensors.keys() else given
    old = TensorSource(named_as_in(reader.old_table, given), likely_table=reader.old_table, copies_devices=False)
    names = old.described.structure.names
    check_disjoint(old.described, old.numbers, names)
    with device.needing_memory("apply a patch"):
        plan = _verified_plan(reader, old, threads)
    if plan.added or plan.removed:
        if not isinstance(state, MutableMapping):
            raise MismatchError("the patch adds, removes or resizes tensors, so it needs a dict to work on")
        if list(given) != names:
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


def _as_saved(model: Model, live: dict[str, Any]) -> dict[str, Any]:
    """Return views of a model's tensors under its checkpoint's names, for a patch between two folders."""
    rearranger = Rearranger(names_for_model(unwrapped(model), live))
    return {name: view for pair in live.items() for name, view in rearranger.views_of(*pair)}


def _verified_plan(reader: PatchReader, old: TensorSource, threads: int) -> PatchPlan:
    table = reader.table_made_from(old)
    require_memory(table.size - old.table.size)  # a small patch can describe any amount of zeros
    old_bytes = readable(old)
    batches: list[ChangeBatch] = []
    reader.replay(old_bytes, threads, batches.append)
    return PatchPlan(old, old_bytes, reader.old_table, table, batches)
