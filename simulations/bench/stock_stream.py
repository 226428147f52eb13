"""What one stream of py-libp2p as it comes (TCP, Noise, yamux) carries between two processes on loopback."""

import multiprocessing
import time
from multiprocessing.connection import Connection

import trio
from libp2p import new_host
from libp2p.abc import IHost, INetStream
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.security.noise import transport as noise
from multiaddr import Multiaddr

_PROTOCOL = TProtocol("/p2psync-bench/flood/1")
_BLOCK_BYTES = 1 << 20
_PATIENCE_SECONDS = 300


def stock_stream_mb_per_s(size: int) -> float:
    """Timed at the receiver, from its first byte to its last."""
    context = multiprocessing.get_context("spawn")
    report, theirs = context.Pipe()
    processes = [context.Process(target=trio.run, args=(_receive, size, theirs))]
    try:
        processes[0].start()
        processes.append(context.Process(target=trio.run, args=(_send, size, _next_from(report))))
        processes[1].start()
        return float(_next_from(report))
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()
                process.join()


def _next_from(report: Connection) -> str:
    if not report.poll(_PATIENCE_SECONDS):
        raise TimeoutError("the stock py-libp2p stream did not finish")
    return str(report.recv())


def _new_host() -> IHost:
    keys = ed25519.create_new_key_pair()
    security = noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
    return new_host(keys, sec_opt={noise.PROTOCOL_ID: security}, muxer_preference="YAMUX")


async def _receive(size: int, report: Connection) -> None:
    async def drain(stream: INetStream) -> None:
        first = len(await stream.read(_BLOCK_BYTES))
        received = first
        start = time.perf_counter()
        while received < size:
            received += len(await stream.read(_BLOCK_BYTES))
        report.send((received - first) / 1e6 / (time.perf_counter() - start))

    host = _new_host()
    host.set_stream_handler(_PROTOCOL, drain)
    async with host.run([Multiaddr("/ip4/127.0.0.1/tcp/0")]):
        report.send(str(host.get_addrs()[0]))
        await trio.sleep(_PATIENCE_SECONDS)


async def _send(size: int, address: str) -> None:
    host = _new_host()
    receiver = info_from_p2p_addr(Multiaddr(address))
    block = bytes(_BLOCK_BYTES)
    async with host.run([]):
        await host.connect(receiver)
        stream = await host.new_stream(receiver.peer_id, [_PROTOCOL])
        for _ in range(0, size, _BLOCK_BYTES):
            await stream.write(block)
        await trio.sleep(_PATIENCE_SECONDS)
