"""Addresses, invites and peer lists."""

import pytest

from p2psync import units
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
    assert units.parse_share("5%") == units.parse_share("0.05") == units.parse_share(0.05) == 0.05
    for text in ("5", "nan", "-1%", "lots", True):
        with pytest.raises(UsageError, match="--loss"):
            units.parse_named(units.parse_share, text, "--loss")


def test_rates_sizes_and_times():
    same = ["50 Mbit/s", "50Mbit", "50mbps", "50 Mb/s", "6.25 MB/s", "6250kB/s", "0.05 Gbit/s", "50\u00a0MBit/s"]
    assert {units.parse_rate(text) for text in same} == {6.25e6}
    assert [units.parse_bytes(text) for text in ("140 MB", "1.5GB", "2 MiB", "7 bytes")] == [140e6, 1.5e9, 2**21, 7]
    assert [units.parse_seconds(text) for text in ("80 ms", "2s", "1.5 min", "1 h", 0)] == [0.08, 2, 90, 3600, 0]
    for parse, wrong in [
        (units.parse_rate, [50, "50", "50 MB", "50M", "0 Mbit/s", "-5 Mbit/s", "1e999 Gbit/s", "80 ms", "1,5 Gbit/s"]),
        (units.parse_bytes, [140, "140 Mb", "140 Mbit", "140 MB/s", "0 MB"]),
        (units.parse_seconds, [80, "80 MB", "-1 s", "5 m"]),
    ]:
        for value in wrong:
            with pytest.raises(ValueError, match=", like "):
                parse(value)


def test_checkpoints_sort_by_their_numbers():
    names = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
    assert sorted([names[2], names[0], names[1]], key=natural_order) == names
