"""One vLLM on several hosts, each of which has a `serve` and a node of its own. The first host leads the others.

- `layout`: this host's place in vLLM's command, and the layers that it needs.
- `link`: the connection between two hosts' `serve`, and its requests.
- `other_hosts`: the first host's side. Start here.
- `headless_engine`: each other host's side.

No weights cross a link: every host's workers read from that host's node. It may import what `vllm` may.
"""
