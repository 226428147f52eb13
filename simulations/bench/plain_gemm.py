"""Stops vLLM's CPU back end from repacking weights, so that it holds them as it would on a GPU.

For tests and benchmarks: give vLLM `--worker-extension-cls simulations.bench.plain_gemm.PlainGemm`.
"""

from typing import Any

import torch
from vllm.model_executor.layers import utils


def _keep_as_it_is(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = _keep_as_it_is


class PlainGemm:
    """Each worker imports this module to find it."""
