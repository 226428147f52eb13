"""--listen, --peer and --peers, which every command that runs a node takes."""

from pathlib import Path
from typing import NamedTuple

from p2psync.client.typed_input import read_peer_list


class NetworkFlags(NamedTuple):
    listen: list[str] | None
    peers: list[str]


def read_network_flags(listen: list[str] | None, peer: list[str] | None, peer_file: Path | None) -> NetworkFlags:
    listening = [address for address in listen if address != "none"] if listen else None
    return NetworkFlags(listening, [*(peer or []), *([] if peer_file is None else read_peer_list(peer_file))])
