"""How long libtorrent takes to spread the same bytes over the same links. Needs root.

All versions are parts of one torrent that every peer has joined, so connections stay open from one to the next.
The source hashes and announces a version's pieces before the clock starts, and only then do the receivers want them.
That favours libtorrent. If they heard of the pieces one by one, all would ask the source for the same first ones.
"""

import hashlib
import itertools
import math
import random
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import libtorrent

from simulations.bench.testbed import (
    Delivery,
    Network,
    Testbed,
    Traffic,
    delivery_of,
    run_from_command_line,
    wait_for,
)
from simulations.netlab.host import Host

_PIECE_BYTES = 64 << 10
_BLOCK_BYTES = 16 << 10  # of one request
_PORT = 6881
_UNWANTED = 0
_WANTED = 4
_ANNOUNCE_SECONDS = 0.5
_STRAGGLER_SECONDS = 1.5  # also lets libtorrent's counters catch up, which they do once a second

_SETTINGS: dict[str, Any] = {
    "enable_dht": False,
    "enable_lsd": False,
    "enable_upnp": False,
    "enable_natpmp": False,
    "dht_bootstrap_nodes": "",
    "alert_mask": 0,
    # TCP, as for the nodes. uTP is no faster here.
    "enable_outgoing_utp": False,
    "enable_incoming_utp": False,
    "unchoke_slots_limit": -1,
    "close_redundant_connections": False,
    "inactivity_timeout": 3600,
    "initial_picker_threshold": 0,  # rarest first from the start
    # The defaults ask the source for many seconds of data at once, before others can offer it, and take twice as long.
    "whole_pieces_threshold": 1,
    "request_queue_time": 1,
}


class _Peer:
    """A libtorrent session on one test host, with one torrent."""

    def __init__(self, host: Host, torrent: bytes, folder: Path, settings: dict[str, Any]) -> None:
        self.endpoint = host.address, _PORT
        with host.entered():  # its threads start here, and so open their sockets on the host
            own: Any = settings | {"listen_interfaces": host.endpoint(_PORT)}
            self._session = libtorrent.session(own)
        parameters = libtorrent.load_torrent_buffer(torrent)
        parameters.save_path = str(folder / host.dns_name)
        parameters.flags &= ~(libtorrent.torrent_flags.paused | libtorrent.torrent_flags.auto_managed)
        self.handle = self._session.add_torrent(parameters)

    def status(self) -> libtorrent.torrent_status:
        return self.handle.status(0)

    def prioritize(self, span: range, priority: int) -> None:
        self.handle.prioritize_pieces([(index, priority) for index in span])

    def close(self) -> None:
        del self._session  # the only way to end it, which waits for its threads


def spread_with_libtorrent(testbed: Testbed, patch_bytes: int, versions: int = 3) -> list[Delivery]:
    """As `spread`, with the size rounded up to whole pieces."""
    count = math.ceil(patch_bytes / _PIECE_BYTES)
    # The last piece is never published, so nobody becomes a seed and hangs up on the others.
    pieces = [random.Random(seed).randbytes(_PIECE_BYTES) for seed in range((1 + versions) * count + 1)]
    torrent = _describe(pieces)
    for_source, for_receivers = _tuned_settings(testbed.network)
    with TemporaryDirectory() as folder, ExitStack() as sessions:

        def start(host: Host, settings: dict[str, Any]) -> _Peer:
            return sessions.enter_context(closing(_Peer(host, torrent, Path(folder), settings)))

        source = start(testbed.source, for_source)
        receivers = [start(host, for_receivers) for host in testbed.receivers]
        _connect_all([source, *receivers])
        spans = (range(first, first + count) for first in range(0, len(pieces) - 1, count))
        return [_deliver(testbed, source, receivers, pieces, span) for span in spans][1:]


def _tuned_settings(network: Network) -> tuple[dict[str, Any], dict[str, Any]]:
    """The source's and the receivers': the best of those tried on 12 receivers at 20 Mbit/s."""
    served_at_once = len(network.receivers_mbit) // 2 + 1  # serving all makes more of them ask for the same pieces
    in_flight = network.source_mbit * 1e6 / 8 / served_at_once * network.rtt_ms / 1e3
    common = _SETTINGS | {"max_out_request_queue": math.ceil((_PIECE_BYTES + 2 * in_flight) / _BLOCK_BYTES)}
    return common | {"unchoke_slots_limit": served_at_once}, common


def _describe(pieces: list[bytes]) -> bytes:
    hashes = b"".join(hashlib.sha1(piece).digest() for piece in pieces)
    info: Any = {
        b"name": b"versions",
        b"length": sum(map(len, pieces)),
        b"piece length": _PIECE_BYTES,
        b"pieces": hashes,
    }
    return libtorrent.bencode({b"info": info})


def _connect_all(peers: list[_Peer]) -> None:
    downloading = libtorrent.torrent_status.states.downloading
    wait_for(lambda: all(peer.status().state == downloading for peer in peers), "libtorrent to start")
    for one, other in itertools.combinations(peers, 2):
        one.handle.connect_peer(other.endpoint)
    wait_for(lambda: all(peer.status().num_peers == len(peers) - 1 for peer in peers), "libtorrent to connect")


def _deliver(testbed: Testbed, source: _Peer, receivers: list[_Peer], pieces: list[bytes], span: range) -> Delivery:
    for peer in receivers:
        peer.prioritize(span, _UNWANTED)
    for index in span:
        source.handle.add_piece(index, pieces[index], 0)
    wait_for(lambda: source.status().num_pieces >= span.stop, "the source to check its pieces")
    time.sleep(_ANNOUNCE_SECONDS + testbed.network.rtt_ms / 1e3)
    before = _traffic(source, receivers)
    start = time.monotonic()
    for peer in receivers:
        peer.prioritize(span, _WANTED)
    wait_for(lambda: all(peer.status().num_pieces >= span.stop for peer in receivers), "libtorrent to deliver")
    seconds = time.monotonic() - start
    time.sleep(_STRAGGLER_SECONDS)
    return delivery_of(testbed.network, seconds, len(span) * _PIECE_BYTES, before, _traffic(source, receivers))


def _traffic(source: _Peer, receivers: list[_Peer]) -> Traffic:
    return Traffic(source.status().total_upload, sum(peer.status().total_download for peer in receivers))


if __name__ == "__main__":
    run_from_command_line(__doc__, spread_with_libtorrent)
