"""The built-in server, as an engine of `p2psync serve`."""

from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import UsageError
from p2psync.integrations.serving.api_keys import check_api_key, check_exposure
from p2psync.integrations.serving.engine import Engine, ServeContext
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.system.extras import require

if TYPE_CHECKING:
    from p2psync.integrations.openai_api.server import HttpServer


class BuiltInEngine(Engine):
    """Serves the swarm's model in this process, with Transformers. The supervisor makes one for each start.

    It owns the `SharedModel`, the `Batcher` and the `HttpServer`. `http` is HOST:PORT, "none", or None for the default.
    `device` is by default a GPU if there is one.
    """

    def __init__(
        self,
        http: str | None = None,
        api_key: str | None = None,
        device: str | None = None,
        is_open_allowed: bool = False,
    ) -> None:
        require("serve", "transformers", *([] if http == "none" else ["starlette", "uvicorn"]))
        check_api_key(api_key)
        import transformers

        from p2psync.integrations.builtin.batcher import Batcher
        from p2psync.integrations.builtin.sampler import BATCH_ROWS
        from p2psync.integrations.builtin.shared_model import SharedModel

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.shared_model = SharedModel(_read_device(device))
        self._batcher = Batcher(self.shared_model)
        self.offer = Offer(Ability.EXCHANGES | Ability.TRUNCATION, BATCH_ROWS)
        self.http_server: HttpServer | None = None
        if http != "none":
            from p2psync.integrations.builtin.api_backend import BuiltInBackend
            from p2psync.integrations.openai_api import routes, server

            check_exposure(server.parse_address(http)[0], api_key is not None, is_open_allowed)
            app = routes.OpenAiApp(BuiltInBackend(self.shared_model, self._batcher), api_key)
            self.http_server = server.HttpServer(http, app)

    def start(self, context: ServeContext) -> Position:
        self._context = context
        if self.http_server is not None:
            context.say(self.http_server.description)
        return self.reload()

    def update(self) -> Position:
        return self._update(in_full=False)

    def reload(self) -> Position:
        return self._update(in_full=True)

    def check(self) -> None:
        if self.http_server is not None:
            self.http_server.check()

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        return self._batcher.submit(request, asker).result()

    def close(self) -> None:
        self.shared_model.close()
        if self.http_server is not None:
            self.http_server.close()

    def _update(self, in_full: bool) -> Position:
        position = self.shared_model.update(self._context, in_full)
        self.offer = replace(self.offer, context=self.shared_model.served().context)
        return position


def _read_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"--device {name} cannot be used: {cause}") from None
    return device
