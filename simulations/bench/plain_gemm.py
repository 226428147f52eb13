"""Stops vLLM's CPU back end from repacking weights, so that it holds them as it would on a GPU.

For tests and benchmarks: give vLLM `--worker-extension-cls simulations.bench.plain_gemm.PlainGemm`.
"""

from typing import Any

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe


def _keep_as_it_is(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def _pack_for_each_call(output: Any, hidden: Any, first: Any, second: Any, *others: Any) -> None:
    instruction_set = others[-2]
    packed = [cpu_moe.cpu_prepack_moe_weight(weights, instruction_set) for weights in (first, second)]
    _run_experts(output, hidden, *packed, *others)


def _keep_experts(kernel: Any, layer: Any) -> None:
    kernel._use_zentorch = False


utils.dispatch_cpu_unquantized_gemm = _keep_as_it_is
_run_experts = cpu_moe.cpu_fused_moe
cpu_moe.cpu_fused_moe = _pack_for_each_call
cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = _keep_experts
for _kernel in (cpu_moe.CPUUnquantizedExperts, *cpu_moe.CPUUnquantizedExperts.__subclasses__()):
    _kernel.__name__ = "TritonExperts"  # the kernel for a GPU that reads experts as they were loaded


class PlainGemm:
    """Each worker imports this module to find it."""
