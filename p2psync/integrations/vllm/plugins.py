"""The entry points. Every vLLM that has p2psync installed loads them, so they import nothing until they are wanted."""

import os
from typing import Any

NAME = "p2psync"

SECRET = "P2PSYNC_VLLM_SECRET"
CONTROL_SOCKET = "P2PSYNC_VLLM_CONTROL"
LENDER_SOCKET = "P2PSYNC_VLLM_LENDER"


def is_under_serve() -> bool:
    return bool(os.environ.get(SECRET))


def register_transfer() -> None:
    if is_under_serve():
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            NAME, "p2psync.integrations.vllm.worker.weight_transfer", "Transfer"
        )


class Endpoint:
    """It adds no route: vLLM's port may be open to anybody, so orders come over a private socket."""

    name = NAME
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        if is_under_serve():
            from p2psync.integrations.vllm.api_server.control import ControlHandler

            self._control = ControlHandler(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if is_under_serve():
            await self._control.run_until_current(engine_client, args)
