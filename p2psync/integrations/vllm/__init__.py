"""vLLM as an engine of `p2psync serve`. This code runs in three kinds of process.

In `serve`:

- `engine`: starts vLLM, and takes it from version to version.
- `command`: reads the user's command, and refuses flags and settings that cannot work.
- `launch`: checks vLLM's installation, and adds p2psync's flags and environment.
- `process`: one running vLLM, and the requests that `serve` sends it.
- `update_paths`: chooses between sparse, dense and adapter updates, by the proof.
- `version_checks`: whether vLLM can hold a version exactly, and whether it needs a restart for it.
- `own_copy`: checks the node's memory before the workers read it.
- `hosts/`: a vLLM that has several hosts.

In vLLM's own processes:

- `plugins`: the entry points that vLLM loads.
- `api_server/`: control requests, rollouts and the API key.
- `worker/`: writing weights into the model.

`messages` and `plugin_env` are what the two sides share. The package may import `serving`, `client` and the packages
beneath those. Only code for vLLM's own processes may import vLLM or torch.
"""
