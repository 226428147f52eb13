"""The entry points that vLLM loads. Any vLLM beside p2psync does so, so they import little outside `serve`."""

from typing import Any

from p2psync.integrations.vllm.plugin_env import PLUGIN_NAME, is_under_serve


def register_transfer() -> None:
    """Registers `SwarmTransferEngine` as a weight-transfer backend. vLLM calls this in each of its processes."""
    if is_under_serve():
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            PLUGIN_NAME, "p2psync.integrations.vllm.worker.weight_transfer", "SwarmTransferEngine"
        )


class Endpoint:
    """The plug-in for vLLM's API server, which starts a `ControlHandler`.

    It adds no route: vLLM's port may be open to anybody, so control requests come over a private socket.
    """

    name = PLUGIN_NAME
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        if is_under_serve():
            from p2psync.integrations.vllm.api_server.control import ControlHandler

            self._control = ControlHandler(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if is_under_serve():
            await self._control.run_until_resumed(engine_client, args)
