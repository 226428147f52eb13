"""Addresses, invites and peer lists."""

from pathlib import Path

import pytest

from p2psync import units
from p2psync.cli.ui.ordering import natural_order
from p2psync.errors import InviteError, NetworkError, ScenarioError, UsageError
from p2psync.options.checks import node_options
from p2psync.options.invite_files import read_invite
from p2psync.options.peer_lists import parse_peer_list, read_peer_list
from p2psync.protocol.addresses import parse_address, parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.simulator.loading import load_scenario
from tests.fuzz.typed import TARGETS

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


A = "/dns/a.example/tcp/1"
B = "/ip6/2001:db8::1/tcp/2"


@pytest.mark.parametrize(
    "text",
    [
        "a.example:1\r[2001:db8::1]:2",
        "\n\n  a.example:1 ,\t[2001:db8::1]:2;\n\x1a",
        '["a.example:1", "[2001:db8::1]:2"]',
        "- a.example:1\n- '[2001:db8::1]:2'",
        "\u201ca.example:1\u201d\u00a0`[2001:db8::1]:2`\u200b",
        "a.example:1\n\ufeffA.Example:01\n/dns/a.example/tcp/1/\n[2001:DB8:0::1]:2",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_peer_lists_as_people_type_them(tmp_path, text, encoding):
    (tmp_path / "peers").write_text(text, encoding)
    assert read_peer_list(tmp_path / "peers") == [A, B]


def test_a_wrapped_multiaddr_is_refused_at_its_line():
    whole = f"/ip4/192.0.2.1/tcp/4001/p2p/{PEER}"
    for cut in range(1, len(whole)):
        with pytest.raises(NetworkError, match=r"^line [23]: "):
            parse_peer_list(f"{B}\n{whole[:cut]}\r\n  {whole[cut:]}\na.example:1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.exa\nmple:1", "line 1: 'a.exa'"),
        ("a.example:40\n01", "line 2: '01'"),
        ("/ip4/192.0.2.1/tcp/40\n01", "line 2: '01'"),
        ("```text\na.example:1\n```", "line 1: 'text'"),
        (f"{A}/p2p/{PEER[:-1]}", "peer id is cut off"),
        (f"{A}/p2p/{PEER}\nworker", "line 2: 'worker'"),
        ("a" * 30 + "-" * 400 + ":1", "more than 400 characters"),
        pytest.param(" ".join(f"h{n}:1" for n in range(10_001)), "10,000 addresses", id="too many"),
    ],
)
def test_a_peer_list_in_doubt_is_refused(text, message):
    with pytest.raises(NetworkError, match=message):
        parse_peer_list(text)


def test_one_flag_may_hold_several_addresses():
    assert node_options(peers=["a.example:1, [2001:db8::1]:2", A]).peers == [A, B]


def test_an_invite_given_as_a_file_of_peers_is_not_quoted():
    with pytest.raises(NetworkError, match="an invite is not a file of addresses") as caught:
        read_peer_list(Path(INVITE.encode()))
    assert INVITE.encode()[-20:] not in str(caught.value)


def test_an_invite_given_as_an_address_is_not_quoted():
    text = INVITE.encode()
    for parse in (parse_dialable, parse_peer_list):
        with pytest.raises(NetworkError, match="an invite is not an address") as caught:
            parse(text)
        assert text[9:20] not in str(caught.value)


@pytest.mark.parametrize(
    "form",
    [
        "{0}{1},",
        "\u201c{0}{1}\u201d",
        "> {0}\r\n> {1}",
        "export P2PSYNC_INVITE='{0}{1}'",
        "{0}{1}\n\n{0}{1}\n",
        "\ufeff{0}\u200b{1}",
    ],
)
def test_invites_as_people_paste_them(tmp_path, form):
    text = form.format(INVITE.encode()[:70], INVITE.encode()[70:])
    (tmp_path / "invite é").write_text(text, "utf-8")
    assert read_invite(text) == read_invite(text.upper()) == read_invite(tmp_path / "invite é") == INVITE


def test_an_invite_in_doubt_is_refused(tmp_path):
    text = INVITE.encode()
    for content, message in [
        ("# none yet\n", "is empty"),
        (f"{text}\n{INVITE.with_addresses([]).encode()}", "several"),
    ]:
        (tmp_path / "invite").write_text(content)
        with pytest.raises(InviteError, match=message):
            read_invite(tmp_path / "invite")
    with pytest.raises(InviteError, match=r"^the invite is cut off"):
        read_invite(f"{text[:30]}\n{text[30:45]}")


def test_a_scenario_as_people_paste_it(tmp_path):
    clean = '[source]\nregion = "asia"\n[[group]]\ncount = 3\nrtt = "30 ms"\nregion = "asia"\n'
    path = tmp_path / "s.toml"
    path.write_text(clean)
    expected = load_scenario(str(path))
    for text in (clean.replace("\n", "\r"), clean.replace(" ", "\u00a0")):
        path.write_text(text, "utf-8")
        assert load_scenario(str(path)) == expected
    path.write_text(f"```toml\n{clean}```\n")
    with pytest.raises(ScenarioError, match="line 1"):
        load_scenario(str(path))
    path.write_text(clean.replace("asia", "Asia.", 1))
    with pytest.raises(ScenarioError, match=r"'Asia\.' and 'asia' look like one"):
        load_scenario(str(path))


def test_the_fuzz_targets_get_past_the_checksum():
    target, seeds = TARGETS["invite"]
    assert all(target(seed) for seed in seeds())


def test_a_bad_peer_list_names_the_line(tmp_path):
    (tmp_path / "peers").write_text("a.example:1\nb.example\n")
    with pytest.raises(NetworkError, match=r"line 2: 'b\.example'"):
        read_peer_list(tmp_path / "peers")


def test_an_invite_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("P2PSYNC_INVITE", INVITE.encode())
    assert read_invite(None) == INVITE


def test_every_cut_off_invite_is_named_as_such_and_never_quoted():
    text = INVITE.encode()
    for length in range(len("p2psync1"), len(text)):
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
