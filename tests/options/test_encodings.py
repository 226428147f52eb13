"""Every file that a user saves opens in UTF-8 and UTF-16, and is refused by name in an 8-bit encoding."""

import pytest

import p2psync
from p2psync.cli.watch.markers import why_not_tracked
from p2psync.options.invite_files import read_invite
from p2psync.options.peer_lists import read_peer_list
from p2psync.options.toml_files import read_toml
from p2psync.store.home.home import Home
from p2psync.store.home.keys import read_key_file, write_trainer_key

SAVES = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: f"\ufeff{text}".replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    home.create()
    _, root = home.own_swarm()
    write_trainer_key(home / "trainer.key", root, 1)
    (home / "peers.txt").write_text("a.example:1\n")
    (home / "node.toml").write_text('out = "/srv/café\u00a0noir"\n', "utf-8")
    return home


def settings_in(path):
    return read_toml(path, p2psync.UsageError, "")


def key_in(path):
    key, grant = read_key_file(path)
    return key.private_bytes_raw(), grant


READERS = [
    ("invite", read_invite),
    ("invite", lambda path: Home(path.parent).invite()),
    ("root.key", lambda path: Home(path.parent).root_key().private_bytes_raw()),
    ("trainer.key", key_in),
    ("peers.txt", read_peer_list),
    ("node.toml", settings_in),
]


@pytest.mark.parametrize("form", SAVES)
@pytest.mark.parametrize(("name", "read"), READERS)
def test_a_file_reads_the_same_however_it_is_saved(home, name, read, form):
    expected = read(home / name)
    (home / name).write_bytes(SAVES[form]((home / name).read_text("utf-8")))
    assert read(home / name) == expected


@pytest.mark.parametrize(("name", "read"), READERS)
def test_an_eight_bit_file_is_refused_with_its_line_and_is_not_quoted(home, name, read):
    text = (home / name).read_text("utf-8")
    (home / name).write_text(f"\n# café\n{text}", "cp1252")
    with pytest.raises(p2psync.Error, match=rf"{name}.*line 2: .*Windows-1252: save the file as UTF-8$"):
        read(home / name)


def test_a_path_keeps_its_accents_and_no_break_spaces(home):
    assert settings_in(home / "node.toml") == {"out": "/srv/café\u00a0noir"}


def test_a_large_file_is_refused(home):
    (home / "peers.txt").write_text("\n" * 2**20 + "a.example:1")
    with pytest.raises(p2psync.NetworkError, match="over 1 MiB"):
        read_peer_list(home / "peers.txt")


@pytest.mark.parametrize("form", SAVES)
def test_a_trainers_tracker_file_is_read(tmp_path, form):
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(SAVES[form]("4\n"))
    assert "still says 4" in why_not_tracked(tmp_path / "global_step_5")
