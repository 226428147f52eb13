"""The flags that every command that runs a node takes."""

from pathlib import Path

from p2psync.client.networking import check_rate, network_settings
from p2psync.client.typed_input import read_peer_list
from p2psync.node.settings import NetworkSettings


def read_network_flags(
    listen: list[str] | None,
    peer: list[str] | None,
    peer_file: Path | None,
    announce: list[str] | None,
    max_upload: str | None,
    max_download: str | None,
) -> NetworkSettings:
    return network_settings(
        [address for address in listen if address != "none"] if listen else None,
        [*(peer or []), *([] if peer_file is None else read_peer_list(peer_file))],
        announce or [],
        check_rate(max_upload, "--max-upload"),
        check_rate(max_download, "--max-download"),
    )
