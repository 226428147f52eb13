"""SGLang as an engine of `p2psync serve`.

Experimental: it is checked against SGLang's source, and has not run with SGLang.

In `serve`:

- `engine`: starts SGLang, and takes it from version to version.
- `command`: reads the user's command, and refuses flags and releases that cannot work.
- `version_checks`: whether SGLang can load a version, and whether it needs a restart for it.
- `updater`: the steps of one update, from the pause to the resume.
- `rollouts`: generates for the trainer.
- `routes`: the HTTP client, with every route and field that p2psync relies on.
- `gate_setup`: the keys and files with which SGLang loads the gate.

In SGLang's own processes:

- `gate`: checks API keys in the HTTP server, and answers 503 while no version is whole.
- `loader`: writes the weights in each worker.

The package may import `serving`, `tensors`, `client` and the packages beneath those. Only `gate` imports SGLang.
"""
