"""Tiny models of the architectures whose tensors `from_pretrained` does not all give one dtype."""

import torch
import transformers

_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DEEPSEEK = _SIZES | _HEADS | _ROUTED | {"kv_lora_rank": 8, "q_lora_rank": 8}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}

SETTINGS = {
    "DeepseekV3ForCausalLM": _DEEPSEEK,  # a router and a buffer
    "Ernie4_5_MoeForCausalLM": _SIZES
    | _HEADS
    | {"moe_intermediate_size": 16, "moe_num_experts": 8},  # renamed on saving
    "Glm4vMoeForConditionalGeneration": {"text_config": _SIZES | _HEADS | _ROUTED, "vision_config": _VISION},
    "GptOssForCausalLM": _SIZES | _HEADS | {"num_local_experts": 4, "head_dim": 16},  # only fp16 keeps its norms
    "NemotronHForCausalLM": _SIZES  # its config holds an infinity
    | _HEADS
    | _EXPERTS
    | {"n_routed_experts": 4, "mamba_num_heads": 8, "mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 16},
    "OlmoHybridForCausalLM": _SIZES | _HEADS,  # its constructor makes a parameter in fp32
    "MixtralForCausalLM": _SIZES | _HEADS,  # its router has DeepSeek's name, and is cast
    "T5ForConditionalGeneration": {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_layers": 1},
}
ROUTER = "model.layers.1.mlp.gate.weight"
ROUTER_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def tiny(architecture="DeepseekV3ForCausalLM", seed=0):
    """In fp32, with values that no narrower dtype holds."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**SETTINGS[architecture])).float()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.1)
    return model
