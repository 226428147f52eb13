"""Fuzz targets for what people type: invites, addresses and peer lists. They may raise p2psync.Error only."""

import base64

from blake3 import blake3

from p2psync.errors import InviteError, NetworkError
from p2psync.options.peer_lists import parse_peer_list
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.protocol.invite import Invite

ADDRESSES = [
    "192.0.2.1:4001",
    "[2001:db8::1]:1",
    "/dns4/a.example/tcp/80",
    "/ip6/::ffff:192.0.2.1/tcp/1/p2p/12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN",
]


def _invite_text(data):
    decoded = Invite.decode(data.decode(errors="replace"))
    assert Invite.decode(decoded.encode()) == decoded


def _invite_body(data):
    """The checksum is added, so that the parsers behind it are reached."""
    _invite_text(b"p2psync1_" + base64.b32encode(data + blake3(data).digest(4)))


def _address(data):
    address = parse_address(data.decode(errors="surrogateescape"))
    assert parse_address(str(address)) == address


def _peer_list(data):
    peers = parse_peer_list(data.decode(errors="replace"))
    assert [str(parse_dialable(peer)) for peer in peers] == peers == parse_peer_list("\n".join(peers))


PARSERS = [_invite_text, _invite_body, _address, _peer_list]


def invite(data):
    """A byte that picks the parser, and its input. Returns whether that was accepted."""
    try:
        PARSERS[int.from_bytes(data[:1]) % len(PARSERS)](data[1:])
    except (InviteError, NetworkError):
        return False
    return True


def invite_seeds():
    for count in (0, 1, len(ADDRESSES)):
        text = Invite(bytes(32), bytes(range(32)), count, tuple(map(parse_address, ADDRESSES[:count]))).encode()
        coded = text.partition("_")[2].upper()
        yield b"\0" + text.encode()
        yield b"\1" + base64.b32decode(coded + "=" * (-len(coded) % 8))[:-4]
    for address in ADDRESSES:
        yield b"\2" + address.encode()
    yield b"\3# racks\r\n" + ", ".join(f'"{address}"' for address in ADDRESSES).encode()
    yield f"\3{ADDRESSES[-1]}\n- {ADDRESSES[0]}".encode()


TARGETS = {"invite": (invite, invite_seeds)}
