"""Addresses, invites and peer lists."""

import pytest

from p2psync.cli.units import parse_share
from p2psync.cli.watching import natural_order
from p2psync.client.typed_input import read_invite, read_peer_list
from p2psync.errors import InviteError, NetworkError, UsageError
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.protocol.invite import Invite

INVITE = Invite(bytes(32), bytes(range(32)), 0, (parse_address("192.0.2.1:4001"),))
PEER = "12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"


@pytest.mark.parametrize(
    ("text", "multiaddr"),
    [
        ("192.0.2.1:4001", "/ip4/192.0.2.1/tcp/4001"),
        ("[2001:db8::1]:1", "/ip6/2001:db8::1/tcp/1"),
        (" trainer.example:80 ", "/dns/trainer.example/tcp/80"),
        (f"/dns4/a.example/tcp/1/p2p/{PEER}", f"/dns4/a.example/tcp/1/p2p/{PEER}"),
    ],
)
def test_addresses(text, multiaddr):
    assert str(parse_dialable(text)) == multiaddr


@pytest.mark.parametrize(
    "text", ["", "host", "host:70000", "192.0.2.300:1", "/ip4/::1/tcp/1", "/ip4/192.0.2.1/udp/1", "0.0.0.0:1", "a b:1"]
)
def test_bad_addresses_are_quoted(text):
    with pytest.raises(NetworkError, match=repr(text)):
        parse_dialable(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = INVITE.encode()
    (tmp_path / "invite").write_text(f'# ours\r\n"{text[:70]}\r\n  {text[70:]}"\r\n', encoding)
    (tmp_path / "peers").write_text('# racks\r\n\r\n"a.example:1", b.example:2 # fast\r\na.example:1\r\n', encoding)
    assert read_invite(tmp_path / "invite") == INVITE
    assert read_peer_list(tmp_path / "peers") == ["/dns/a.example/tcp/1", "/dns/b.example/tcp/2"]


def test_a_bad_peer_list_names_the_line(tmp_path):
    (tmp_path / "peers").write_text("a.example:1\nb.example\n")
    with pytest.raises(NetworkError, match=r"line 2: 'b\.example'"):
        read_peer_list(tmp_path / "peers")


def test_an_invite_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("P2PSYNC_INVITE", INVITE.encode())
    assert read_invite(None) == INVITE


def test_every_cut_off_invite_is_named_as_such_and_never_quoted():
    text = INVITE.encode()
    for length in range(len("p2psync1_"), len(text)):
        with pytest.raises(InviteError, match=r"^the invite is cut off or mistyped: copy the whole line again$"):
            read_invite(text[:length])
    with pytest.raises(InviteError, match=r"^this is not an invite: one starts with 'p2psync1_'$"):
        read_invite(text[20:])
    with pytest.raises(InviteError, match="upgrade"):
        read_invite(text.replace("p2psync1", "p2psync2"))
    assert repr(INVITE.secret) not in repr(INVITE)


def test_shares():
    assert parse_share("5%", "--loss") == parse_share("0.05", "--loss") == 0.05
    for text in ("5", "nan", "-1%", "lots"):
        with pytest.raises(UsageError, match="--loss"):
            parse_share(text, "--loss")


def test_checkpoints_sort_by_their_numbers():
    names = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
    assert sorted([names[2], names[0], names[1]], key=natural_order) == names
