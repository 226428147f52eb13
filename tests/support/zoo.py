"""Tiny random models of many architectures. Most are saved under other names or layouts than they have in memory."""

import copy

import pytest
import torch
import transformers

from tests.support.models import SIZES

_TEXT = SIZES | {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2, "initializer_range": 0.1}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_QWEN_MOE = _TEXT | _EXPERTS | {"num_experts": 12}  # more than ten, whose names sort otherwise than their numbers
_ROUTED = _TEXT | _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = _ROUTED | {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
_LOCAL_EXPERTS = _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
_GATED_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}}
_CLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_CLIP |= {"image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_VISION = _QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": []}

SETTINGS = {
    "LlamaForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT | {"head_dim": 16, "tie_word_embeddings": True},
    "GPT2LMHeadModel": SIZES,
    "GPTNeoXForCausalLM": _TEXT,
    "OlmoHybridForCausalLM": _TEXT,  # a convolution that is saved in three parts
    "HrmTextForCausalLM": _TEXT | {"head_dim": 16, "H_cycles": 1, "L_cycles": 1},  # layers that are saved joined
    "MixtralForCausalLM": _LOCAL_EXPERTS,
    "PhimoeForCausalLM": _LOCAL_EXPERTS,
    "MiniMaxM2ForCausalLM": _LOCAL_EXPERTS | {"head_dim": 16},
    "GraniteMoeForCausalLM": _LOCAL_EXPERTS,
    "GptOssForCausalLM": _LOCAL_EXPERTS | {"head_dim": 16},
    "Qwen2MoeForCausalLM": _QWEN_MOE | {"shared_expert_intermediate_size": 32},
    "Qwen3MoeForCausalLM": _QWEN_MOE,
    "Qwen3NextForCausalLM": _QWEN_MOE | _GATED_DELTA | {"shared_expert_intermediate_size": 32},
    "OlmoeForCausalLM": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2},
    "DeepseekV3ForCausalLM": _LATENT,
    "Glm4MoeForCausalLM": _ROUTED,
    "Ernie4_5_MoeForCausalLM": _TEXT | {"moe_intermediate_size": 32, "moe_num_experts": 8},
    "LaraMiniForCausalLM": _TEXT | {"head_dim": 16, "tie_word_embeddings": False},  # unequal layers, saved joined
    "LlavaForConditionalGeneration": {"text_config": _TEXT, "vision_config": _CLIP},
    "Gemma3ForConditionalGeneration": {
        "text_config": _TEXT | {"head_dim": 16},
        "vision_config": _CLIP,
        "mm_tokens_per_image": 4,
    },
    "Qwen2_5_VLForConditionalGeneration": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VISION},
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": _QWEN_MOE | _MROPE | {"head_dim": 16},
        "vision_config": _QWEN3_VISION,
    },
    "Qwen3_5ForConditionalGeneration": {"text_config": _TEXT | _GATED_DELTA, "vision_config": _QWEN3_VISION},
    "Kimi_K25ForConditionalGeneration": {  # its tower's q and k are permuted, and saved joined with v
        "text_config": _LATENT,
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
        "projection_hidden_size": 32,
    },
}
PROMPT = torch.tensor([[3 + number * 7 % 200 for number in range(24)]])


def model_of(architecture, seed=0, dtype=torch.float32, **settings):
    """Every weight is random, so that no two are alike. `settings` go into its config."""
    if not hasattr(transformers, architecture):
        pytest.skip(f"this release of Transformers has no {architecture}")
    kind = getattr(transformers, architecture)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = kind._from_config(kind.config_class(**copy.deepcopy(SETTINGS[architecture] | settings)), dtype=dtype)
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn(parameter.shape)
    return model.eval()


@torch.no_grad()
def logits_of(model):
    return model(input_ids=PROMPT, use_cache=False).logits


def loaded_like(model, folder, **options):
    """`from_pretrained`, in memory of its own: kernels add in another order where a mapped file misaligns a tensor."""
    loaded = type(model).from_pretrained(folder, **options)
    for parameter in loaded.parameters():
        parameter.data = parameter.data.clone()
    return loaded
