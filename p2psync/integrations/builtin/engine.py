"""The built-in server, as an engine of `p2psync serve`."""

from typing import TYPE_CHECKING

import torch

from p2psync.client.rollouts.engine_session import stop_if_abandoned
from p2psync.errors import UsageError
from p2psync.integrations.extras import require
from p2psync.integrations.serving.api_keys import check_api_key
from p2psync.integrations.serving.engine import Engine, ServeContext
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout

if TYPE_CHECKING:
    from p2psync.integrations.builtin.http.server import HttpServer


class BuiltInEngine(Engine):
    """Serves the swarm's model in this process, with Transformers. The supervisor makes one for each start.

    It owns the `SharedModel` and the `HttpServer`. `http` is HOST:PORT, "none", or None for the default. `device` is by
    default a GPU if there is one.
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

        from p2psync.integrations.builtin.shared_model import SharedModel

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.shared_model = SharedModel(_read_device(device))
        self.http_server: HttpServer | None = None
        if http != "none":
            from p2psync.integrations.builtin.http import routes, server

            app = routes.OpenAiApp(self.shared_model, api_key)
            self.http_server = server.HttpServer(http, app, api_key is not None, is_open_allowed)

    def start(self, context: ServeContext) -> Position:
        self._context = context
        if self.http_server is not None:
            context.say(self.http_server.description)
        return self.reload()

    def update(self) -> Position:
        return self.shared_model.update(self._context, in_full=False)

    def reload(self) -> Position:
        return self.shared_model.update(self._context, in_full=True)

    def check(self) -> None:
        if self.http_server is not None:
            self.http_server.check()

    def generate(self, request: Request) -> list[Rollout]:
        def stop_if_unwanted() -> None:
            self.shared_model.check_open()
            stop_if_abandoned()

        with self.shared_model.borrow() as model:
            return model.sampler.rollouts(request, model.position, stop_if_unwanted)

    def close(self) -> None:
        self.shared_model.close()
        if self.http_server is not None:
            self.http_server.close()


def _read_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"--device {name} cannot be used: {cause}") from None
    return device
