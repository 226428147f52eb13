"""The built-in server, as an engine of `p2psync serve`."""

import torch

from p2psync.errors import UsageError
from p2psync.integrations.extras import require
from p2psync.integrations.serving.engine import Engine, Site
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout


class BuiltInEngine(Engine):
    """`http` is HOST:PORT, "none", or None for the default. `device` is by default a GPU if there is one."""

    def __init__(self, http: str | None = None, api_key: str | None = None, device: str | None = None) -> None:
        require("serve", "transformers")
        import transformers

        from p2psync.integrations.builtin.served import Served

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.served = Served(_read_device(device))

    def start(self, site: Site) -> Position:
        self._site = site
        return self.reload()

    def update(self) -> Position:
        return self.served.update(self._site, in_full=False)

    def reload(self) -> Position:
        return self.served.update(self._site, in_full=True)

    def check(self) -> None:
        self.served.check_open()

    def generate(self, request: Request) -> list[Rollout]:
        with self.served.borrow() as replica:
            samples = replica.sampler.samples(request)
            for _ in replica.sampler.draw(samples, request.sampling):
                self.served.check_open()
            return [replica.sampler.rollout(sample, replica.position) for sample in samples]

    def close(self) -> None:
        self.served.close()


def _read_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"--device {name} cannot be used: {cause}") from None
    return device
