"""Asking a swarm's engines for rollouts, and answering.

- `prompts`: checks the arguments of `Publisher.generate`.
- `rank_prompts`: joins the prompts of all ranks.
- `dispatch`: the trainer's side, which shares batches among engines, and retries those that fail or are late.
- `engine_session`: the worker's side, which reports the served version and answers calls.
- `payloads`: requests and replies as bytes.

Of `client`, it may import only `arguments` and `local`.
"""
