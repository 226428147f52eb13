"""Loaded into vLLM's workers. An update fails halfway for as many times as there are files in $FAULTS.

$BROKEN names a fault that is silent, and that only the proof can find.
"""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

from p2psync.integrations.vllm.placement import Placement
from p2psync.integrations.vllm.worker import expert_packing
from p2psync.integrations.vllm.worker.version_tensors import VersionTensors

if os.environ.get("PLAIN_GEMM"):
    import simulations.bench.plain_gemm  # noqa: F401
if os.environ.get("BROKEN") == "packing":  # as vLLM's reload is by itself
    expert_packing._packing_after = lambda method: nullcontext()
if os.environ.get("BROKEN") == "scatter":
    write = Placement.write

    def write_without_sparse_mlp(self, updates, threads):
        write(self, {name: it for name, it in updates.items() if not ("mlp" in name and isinstance(it, list))}, threads)

    Placement.write = write_without_sparse_mlp


def or_fail(read):
    def read_or_fail(version, entry):
        if entry.name == "model.layers.1.self_attn.q_proj.weight":  # after k_proj, with which it is fused
            for fault in Path(os.environ["FAULTS"]).iterdir():
                with suppress(FileNotFoundError):  # another worker took it
                    fault.unlink()
                    raise RuntimeError("a staged fault")
        return read(version, entry)

    return read_or_fail


VersionTensors.tensor, VersionTensors.changes_to = or_fail(VersionTensors.tensor), or_fail(VersionTensors.changes_to)


class Faults:
    pass
