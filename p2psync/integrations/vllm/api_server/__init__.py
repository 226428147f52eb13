"""What runs in vLLM's API server.

- `control`: carries out the requests of `serve`, such as pause, update and resume.
- `generation`: samples rollouts, and scores the proof's probe.
- `key_check`: requires the API key on every route.

It may import vLLM, `serving`, and the shared `messages` and `plugin_env`. Only `plugins` imports it.
"""
