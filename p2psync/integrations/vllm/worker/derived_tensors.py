"""Telling whether a model computes from its parameters as they are, or from tensors that it has derived from them.

A write in place would miss a derived tensor, and nothing but the model's output would show it.
"""

import re
from typing import Any

import torch

_PLAIN_METHODS = ("NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_PLAIN_ATTENTION = ("Attention", "MMEncoderAttention")
_PLAIN_EXPERTS = ("TritonExperts", "BatchedTritonExperts")
# Releases spell these names in two ways. DeepGEMM, Marlin, FlashInfer and the kernels for a CPU repack.
_PLAIN_FP8_KERNEL = re.compile(r"(Cutlass|Triton|\w+WiseTorch)Fp8(Block)?(ScaledMM)?(Linear)?Kernel", re.IGNORECASE)


def describe_derived(model: torch.nn.Module) -> str | None:
    """Describes a layer that may keep a repacked copy of its weights, if any does."""
    for name, layer in model.named_modules():
        if kernel := _repacking_kernel(layer):
            return f"{name!r} uses {kernel}"
        if getattr(layer, "cpu_linear", torch.nn.functional.linear) is not torch.nn.functional.linear:
            return "vLLM may repack weights on a CPU"
        if _has_deriving_hook(layer) or joins_gates(layer):
            return f"{type(layer).__name__} derives tensors from its weights"
    return None


def joins_gates(layer: torch.nn.Module) -> bool:
    """Whether it is a mixture that keeps a copy of its router, joined with its shared expert's gate."""
    return bool(getattr(layer, "_fse_fuse_gate", False))


def quant_method_name(layer: torch.nn.Module) -> str:
    return type(getattr(layer, "quant_method", None)).__name__


def _repacking_kernel(layer: Any) -> str | None:
    """Names what the layer computes with, unless that is known to read the parameters as they were loaded."""
    name = quant_method_name(layer)
    if name in _PLAIN_METHODS or name.endswith("KVCacheMethod"):  # a cache's scales in a checkpoint fail `Placement`
        return None
    if mixture := getattr(layer.quant_method, "moe_kernel", None):
        name = type(mixture.fused_experts).__name__
        return None if name in _PLAIN_EXPERTS else name
    scheme = getattr(layer, "scheme", layer.quant_method)
    name = type(getattr(scheme, "fp8_linear", scheme)).__name__
    return None if _PLAIN_FP8_KERNEL.fullmatch(name) else name


def _has_deriving_hook(layer: torch.nn.Module) -> bool:
    kind = type(layer).__name__
    if kind in _PLAIN_ATTENTION:
        return getattr(getattr(layer, "impl", None), "sinks", None) is not None  # some kernels keep a cast copy
    # A mixture's method is a module too, and is judged by its kernel. A runner's hook only joins gates.
    return hasattr(layer, "process_weights_after_loading") and not kind.endswith(("Method", "MoERunner"))
