"""Benchmarks. Each prints its figures beside a baseline from the same run. docs/performance.md has the results.

- The codec: `codec`, `cases`, `run` and `scale`. They use the baselines in `formats` and `entropy`, and the weights
  from `steps` and `synthetic`.
- One host: `live` and `engine_pause`, with `vllm_on_cpu` and `plain_gemm` for vLLM.
- The network: `swarm`, `spread`, `loop` and `loopback`. They use the baselines in `torrent`, `plain_tcp` and
  `stock_stream`, and the hosts from `testbed`. `lab` checks the test network itself.
- `measuring` takes times and memory, and prints the tables.

They may import any of p2psync, and `simulations.netlab`.
"""
