"""vLLM under `p2psync serve`: `engine` runs in `serve`, `control` in its API server, `transfer` in its workers."""
