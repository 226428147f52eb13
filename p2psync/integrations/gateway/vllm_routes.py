"""What trainers ask a vLLM server about itself, answered for the swarm as a whole."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from p2psync import __version__
from p2psync.integrations.gateway.swarm_backend import SwarmBackend
from p2psync.integrations.openai_api.completing import json_response


def vllm_routes(backend: SwarmBackend) -> list[Route]:
    async def server_info(_: Request) -> Response:
        """With no `lora_config`, TRL merges an adapter, and sends the weights through its weight transfer."""
        model = {"logprobs_mode": "processed_logprobs", "max_model_len": await backend.context()}
        config = {"model_config": model, "lora_config": None, "parallel_config": {"data_parallel_size": 1}}
        return json_response({"vllm_config": config})

    async def version(_: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(_: Request) -> Response:
        """Clients hold requests back as the KV cache fills. The scheduler does that here, so the gateway has none."""
        backend.version()
        gauges = {"num_requests_running": backend.pulse.running, "num_requests_waiting": backend.pulse.waiting}
        gauges["kv_cache_usage_perc"] = 0
        lines = (f'# TYPE vllm:{name} gauge\nvllm:{name}{{model_name="p2psync"}} {gauges[name]}\n' for name in gauges)
        return PlainTextResponse("".join(lines))

    return [Route("/server_info", server_info), Route("/version", version), Route("/metrics", metrics)]
