"""The lean channel against stock py-libp2p and js-libp2p, as dialler and as listener."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import trio
from libp2p import new_host
from libp2p.host.ping import PingService
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.utils.varint import read_varint_prefixed_bytes
from multiaddr import Multiaddr

from p2psync.node.net.host import lean_stream
from tests.support.channel import ECHO, MIB, echo, echoed, in_trio, random_bytes, running_node

IDENTIFY = "/ipfs/id/1.0.0"
DATA = random_bytes(6 * MIB + 1)


async def assert_pings_and_identifies(host, peer):
    assert len(await PingService(host).ping(peer, 2)) == 2
    identity = Identify.FromString(await read_varint_prefixed_bytes(await host.new_stream(peer, [IDENTIFY])))
    assert ECHO in identity.protocols


async def assert_serves_a_lean_dialler(port, peer_id):
    async with running_node() as node, trio.open_nursery() as nursery:
        connection = await node.dial(port)
        assert str(connection.muxed_conn.peer_id) == peer_id
        await assert_pings_and_identifies(node.host.libp2p, ID.from_base58(peer_id))
        stream = lean_stream(await node.host.open_stream(connection, ECHO))
        stream.send_urgent(b"first")
        nursery.start_soon(stream.send_bulk, DATA)
        assert await stream.receive_exactly(5 + len(DATA)) == b"first" + DATA
        await stream.close()
        with pytest.raises(EOFError):
            await stream.receive_exactly(1)


@in_trio
async def test_stock_py_libp2p_dials():
    stock = new_host()
    async with running_node() as node, stock.run([]):
        info = info_from_p2p_addr(Multiaddr(node.address))
        await stock.connect(info)
        await assert_pings_and_identifies(stock, info.peer_id)
        assert await echoed(await stock.new_stream(info.peer_id, [ECHO]), DATA) == DATA
        await stock.close()


@in_trio
async def test_stock_py_libp2p_listens():
    stock = new_host()
    stock.set_stream_handler(ECHO, echo)
    async with stock.run([Multiaddr("/ip4/127.0.0.1/tcp/0")]):
        await assert_serves_a_lean_dialler(int(stock.get_addrs()[0].value_for_protocol("tcp")), str(stock.get_id()))
        await stock.close()


@pytest.fixture(scope="module")
def js_peer(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("js-libp2p needs node and npm")
    folder = shutil.copytree(Path(__file__).parent / "js", tmp_path_factory.mktemp("js") / "peer")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return ["node", str(folder / "peer.js")]


@pytest.mark.network
@in_trio
async def test_js_libp2p_dials(js_peer):
    async with running_node() as node:
        finished = await trio.run_process([*js_peer, "dial", node.address, str(len(DATA))], capture_stdout=True)
    report = json.loads(finished.stdout)
    assert report["milliseconds"] >= 0
    assert report["id"] == node.host.peer_id and ECHO in report["protocols"]
    assert report["echoed"]


@pytest.mark.network
def test_js_libp2p_listens(js_peer):
    with subprocess.Popen([*js_peer, "listen"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            report = json.loads(process.stdout.readline())
            in_trio(assert_serves_a_lean_dialler)(report["port"], report["id"])
        finally:
            process.kill()
