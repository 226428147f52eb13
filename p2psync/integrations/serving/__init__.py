"""`p2psync serve`: keeping an engine at the node's version. These are the parts that all engines share.

- `engine`: the interface that each engine implements.
- `supervisor`: starts, updates and restarts the engine, and reports the version that it serves.
- `proof`: the check that an update path gives the same logprobs as the engine's own load.
- `proof_weights`: the altered weights that the proof writes.
- `failed_proof`: skips the proof for some starts after it has failed.
- `shared_lease`: lends the node's weights to all of an engine's worker processes.
- `messaging`: messages on the sockets between `serve` and an engine's processes.
- `engine_process`: runs the user's command, and explains why it ended.
- `engine_output`: forwards and parses what that command prints.
- `watchdog`: ends the engine if `serve` is killed.
- `engine_folder`: writes the checkpoint that an engine starts from.
- `startup_files`: decides whether a changed config or tokenizer needs a restart.
- `quantised_versions`: refuses fp8 that an engine would quantise again.
- `adapter_base`: finds and checks the base model of an adapter.
- `api_keys`: requires a key of an engine that listens beyond loopback, and checks bearer tokens.

It may import `client` and the packages beneath it, but no engine's package, and not torch.
"""
