"""What runs in vLLM's API server.

- `control`: carries out the requests of `serve`, such as pause, update and resume.
- `generation`: samples rollouts.
- `message_parsing`: finds a rollout's tool calls with vLLM's own parser.
- `probe`: scores the proof's probe.
- `key_check`: requires the API key on every route.

It may import vLLM, `serving`, `generation`, and the shared `messages` and `plugin_env`. Only `plugins` imports it.
"""
