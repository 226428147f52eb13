"""Benchmarks. Each prints its figures beside a baseline from the same run. docs/performance.md has the results.

- The codec: `codec`, `cases`, `run` and `scale`. They use the baselines in `formats` and `entropy`, and the weights
  from `steps` and `synthetic`. `codec` includes `two_cores` and `gil`, which also run alone. `gil` samples with
  `gil_sampler`, and runs a node's encoder through `node_encoding`.
- One host: `live` and `engine_pause`, with `vllm_on_cpu` and `plain_gemm` for vLLM. `live` includes
  `many_tensors`, which also runs alone. Both use the nodes from `local_swarm`, and `host_memory`.
- Models: `models`, for quantised publishing. It includes `mixtures`, which also runs alone.
- A GPU: `gpu`, with `gpu_model` and `gpu_baselines`. `rehearsal` lets it, and the GPU's tests, run on a CPU.
- The network: `swarm`, `spread`, `loop` and `loopback`. They use the baselines in `torrent`, `plain_tcp` and
  `stock_stream`, and the hosts from `testbed`. `lab` checks the test network itself.
- `measuring` takes times and memory, and prints the tables.

They may import any of p2psync, and `simulations.netlab`.
"""
