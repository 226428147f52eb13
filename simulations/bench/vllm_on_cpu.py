"""The variables with which vLLM starts quickly on a small CPU host, and talks only to itself."""

CPU_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a lone worker then needs no process of its own
    "TORCHDYNAMO_DISABLE": "1",  # or each start compiles the sampler
}
