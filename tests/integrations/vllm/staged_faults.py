"""Loaded into vLLM's workers. An update fails halfway for as many times as there are files in $FAULTS.

$BROKEN names a fault that is silent, and that only the proof can find.
"""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from p2psync.integrations.vllm.placement import Placement
from p2psync.integrations.vllm.worker import expert_packing
from p2psync.integrations.vllm.worker.reloading import Reloader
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


reload_draft = Reloader.reload_draft


def reload_and_save_draft(self, draft, *others):
    reload_draft(self, draft, *others)
    norms = {name: each.data for name, each in draft.named_parameters() if "norm" in name}
    torch.save(norms, Path(os.environ["FAULTS"]).with_name("draft.pt"))


Reloader.reload_draft = reload_and_save_draft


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


take_from_last_stage = GPUModelRunner.sync_and_gather_intermediate_tensors


def take_into_new_buffers(runner, *arguments):
    """vLLM makes a later stage's buffers in its warm-up, which the CPU build skips."""
    if runner.intermediate_tensors is None:
        sizes = runner.max_num_tokens, runner.model_config.dtype, runner.device
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(*sizes)
    return take_from_last_stage(runner, *arguments)


GPUModelRunner.sync_and_gather_intermediate_tensors = take_into_new_buffers


class Faults:
    pass
