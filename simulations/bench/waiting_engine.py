"""A stand-in for an engine, which waits where a real one would compute. It is a worker, or else a bare HTTP server."""

import argparse
import asyncio
import json
import random
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import p2psync
from p2psync.client.rollouts.asker import Asker
from p2psync.client.rollouts.engine_session import EngineSession
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home

_SLOTS = 4
_NOISE = 1 << 16  # tokens and logprobs to cut completions from, which compress no better than real ones


class WaitingEngine:
    """Takes the same time for each sample, and never has more than `capacity` under way."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self.position = NOTHING
        self._seconds = seconds
        self._free = capacity
        self._changed = threading.Condition()
        self._tokens = [random.randrange(50_000) for _ in range(_NOISE)]
        self._logprobs = [-random.expovariate(1) for _ in range(_NOISE)]

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        samples = list(request.samples())
        with self._changed:
            self._changed.wait_for(lambda: self._free >= len(samples))
            self._free -= len(samples)
        first = self.position
        time.sleep(self._seconds)
        with self._changed:
            self._free += len(samples)
            self._changed.notify_all()
        length = request.sampling.max_tokens
        cuts = [(prompt, slice(start := seed * 7919 % (_NOISE - length), start + length)) for prompt, seed in samples]
        return [
            Rollout(prompt.tokens or [], self._tokens[cut], self._logprobs[cut], "", "length", first, "", self.position)
            for prompt, cut in cuts
        ]


def follow(invite: Path, home: Path, seconds: float, capacity: int, listen: str | None) -> None:
    engine = WaitingEngine(seconds, capacity)
    offer = Offer(Ability.EXCHANGES | Ability.TRUNCATION | Ability.BATCHES_SEEDED, capacity)
    with (
        p2psync.Subscriber(invite, home, listen) as subscriber,
        closing(EngineSession(Home(home), True, engine.generate, _SLOTS, offer)) as session,
    ):
        while True:
            subscriber.wait(engine.position.version + 1, None)
            engine.position = subscriber.position or NOTHING
            session.serves(engine.position)


def answer_over_http(port: int, seconds: float) -> None:
    """With no framework, and so with far less work for a request than any real engine's server."""
    import uvicorn

    async def app(scope: Any, receive: Any, send: Any) -> None:
        length = json.loads((await receive())["body"])["max_tokens"]
        await asyncio.sleep(seconds)
        body = json.dumps({"choices": [{"text": "", "token_ids": list(range(length))}]}).encode()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    uvicorn.run(app, host="127.0.0.1", port=port, lifespan="off", log_level="error", interface="asgi3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="that a sample takes")
    parser.add_argument("--capacity", type=int, default=32)
    parser.add_argument("--invite", type=Path)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--listen")
    parser.add_argument("--http-port", type=int)
    given = parser.parse_args()
    if given.http_port:
        answer_over_http(given.http_port, given.seconds)
    else:
        follow(given.invite, given.home, given.seconds, given.capacity, given.listen)


if __name__ == "__main__":
    main()
