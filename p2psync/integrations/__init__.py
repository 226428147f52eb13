"""Trainers and inference engines. Each is optional, and imports its framework only when it is used.

For trainers, and public:

- `trl/`: a callback for Transformers' Trainer, and rollouts and weight transfer for TRL.
- `peft/`: publishing a PEFT model.
- `verl`: verl's checkpoint engine, and `verl_shards`: its ranks' shards as slices.
- `gateway/`: the swarm's engines as one OpenAI-compatible server.

For `p2psync serve`:

- `serving/`: the supervisor, the proof, and all else that engines share.
- `vllm/`, `sglang/` and `builtin/`: one engine each.

Helpers:

- `openai_api/`: the HTTP API of the built-in server and of the gateway.
- `generation/`: prompts, stop strings and streams, alike for all engines.
- `tensor_stream`: a version as a stream of checked tensors.
- `transformers_checkpoint`: configs and tied heads, so that Transformers can load what is published.

This package may import `client` and the packages beneath it, but not `node`. Only `cli` imports it.
"""

from p2psync.platforms import refuse_windows

refuse_windows()
