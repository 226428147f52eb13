"""The gateway: one OpenAI-compatible server beside the trainer, with all the swarm's engines behind it.

- `gateway`: `Gateway`, which starts and stops it.
- `swarm_backend`: gives each request to the scheduler in the trainer's node.
- `served_files`: the tokenizer and the config of the trainer's version.
- `vllm_routes`: what trainers ask a vLLM server about itself.

It may import `openai_api`, `generation`, `serving`, `client` and the packages beneath those. It imports no torch.
"""

from p2psync.system.extras import require

require("gateway", "starlette", "uvicorn", "transformers")

from p2psync.integrations.gateway.gateway import Gateway  # noqa: E402

__all__ = ["Gateway"]
