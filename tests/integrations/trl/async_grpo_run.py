"""Runs the page's recipe for AsyncGRPOTrainer on a CPU, in a folder that has a swarm's home in `run/trainer`.

Three things are replaced: FlashAttention's kernel, the GPU's name, and the check that the trainer has vLLM installed.
"""

import json
import re
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import datasets
import torch
from torch.nn.attention.bias import causal_lower_right
from trl.chat_template_utils import qwen2_5_chat_template
from trl.experimental.async_grpo import AsyncGRPOConfig, AsyncGRPOTrainer

import p2psync
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import QUIET, ROOT, varied_reward


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, *_, softmax_scale, **__):
    outputs = []
    for asking, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        parts = [each.transpose(0, 1) for each in (query[slice(*asking)], key[slice(*seen)], value[slice(*seen)])]
        mask = causal_lower_right(parts[0].shape[1], parts[1].shape[1])._materialize()
        attended = torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


def replace_what_needs_a_gpu():
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"  # for the share of its peak speed that TRL logs
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and "_flash_attn" in vars(module):
            module._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
        if name.startswith("trl.") and name.endswith(("weight_transfer", "async_rollout_worker")):
            module.is_vllm_available = lambda **_: True


def main():
    replace_what_needs_a_gpu()
    # Like many real models, it names no padding token, and the trainer fills in the tokenizer's.
    tiny_model(initializer_range=0.1, pad_token_id=None).save_pretrained("model")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = qwen2_5_chat_template  # TRL 1.16 takes only a template that it knows
    tokenizer.save_pretrained("model")
    sizes = {"max_steps": 4, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    names = {
        "p2psync": p2psync,
        "AsyncGRPOTrainer": AsyncGRPOTrainer,
        "rank": 0,
        "address": sys.argv[2],
        "model": "model",
        "reward": varied_reward,
        "dataset": datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": str(n)}]} for n in range(50)]),
        "config": AsyncGRPOConfig("output", vllm_server_base_url=sys.argv[1], temperature=0.8, **QUIET | sizes),
    }
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/integrations/trl.md").read_text(), re.DOTALL)[-1], names)
    with names["publisher"] as publisher:
        publisher.wait(nodes=1, timeout=90, serving=True)
        Path("result.json").write_text(json.dumps([publisher.version, names["trainer"].state.log_history]))


if __name__ == "__main__":
    main()
