"""Requests a second through the gateway on loopback, against calling an engine directly. Part of `make bench-loop`."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

import p2psync
from simulations.bench.measuring import print_table

IN_FLIGHT = 500
ANSWER_SECONDS = 0.2
TOKENS = 16

_LOOPBACK = "127.0.0.1:0"
_BODY = json.dumps({"prompt": list(range(1, 33)), "max_tokens": TOKENS}).encode()
_REQUEST = b"POST /v1/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)


async def requests_a_second(port: int, seconds: float) -> float:
    """The client writes its own HTTP, since a library's would take much of the two cores that all processes share."""
    started = time.perf_counter()

    async def keep_asking() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answered = 0
        with closing(writer):
            while time.perf_counter() < started + seconds:
                writer.write(_REQUEST)
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
                if not head.startswith(b"HTTP/1.1 200"):
                    raise p2psync.EngineError(body.decode())
                answered += 1
        return answered

    answered = sum(await asyncio.gather(*(keep_asking() for _ in range(IN_FLIGHT))))
    return answered / (time.perf_counter() - started)


def _start(stack: ExitStack, *arguments: object) -> psutil.Process:
    process = stack.enter_context(
        subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL)
    )
    stack.callback(process.terminate)
    return psutil.Process(process.pid)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def measure(seconds: float = 10.0, rounds: int = 3) -> None:
    engine = "simulations.bench.waiting_engine", ANSWER_SECONDS
    direct = _free_port()
    through = _free_port()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        publisher = stack.enter_context(p2psync.Publisher(folder / "trainer", _LOOPBACK, linger=0))
        _start(stack, *engine, f"--http-port={direct}")
        gateway = _start(stack, "p2psync", "gateway", f"--home={folder}/trainer", f"--http=127.0.0.1:{through}")
        joining = f"--invite={folder}/trainer/invite", f"--home={folder}/worker", f"--listen={_LOOPBACK}"
        worker = _start(stack, *engine, "--capacity=512", *joining)
        publisher.wait(publisher.publish({"weights": torch.ones(4)}), 1, 600, serving=True)
        processes = [gateway, psutil.Process(publisher.status()["pid"]), *worker.children(), worker]
        asyncio.run(requests_a_second(through, seconds / 2))
        rows = []
        for number in range(1, rounds + 1):
            baseline, rate = (asyncio.run(requests_a_second(port, seconds)) for port in (direct, through))
            memory = [f"{each.memory_info().rss / 1e6:.0f}" for each in processes]
            rows.append([number, f"{baseline:,.0f}", f"{rate:,.0f}", f"{rate / baseline:.2f}", ", ".join(memory)])
    headings = [
        "Round",
        "Directly",
        "Through the gateway",
        "Ratio",
        "MB: gateway, trainer's node, worker's node, engine",
    ]
    print_table(f"Requests a second, with {IN_FLIGHT} in flight", headings, rows)
