"""What a release stored opens whole in every later one. Data from a later one is refused, and left as it is."""

import base64
import json
import os
import shutil
import struct
from pathlib import Path

import msgpack
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from safetensors.torch import load_file

import p2psync
from p2psync.cli.watch.watcher import Watcher
from p2psync.codec.packing import pack, unpack_untyped
from p2psync.codec.patchfile import MAGIC
from p2psync.protocol import handshake
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import open_seal
from p2psync.store.home.home import Home
from p2psync.store.home.keys import read_credentials, read_key_file
from p2psync.store.home.pem import encode_key
from tests.release.freeze import CONFIG, FROZEN, VERSIONS
from tests.support.processes import LOOPBACK, PATIENCE, eventually, without_addresses
from tests.support.weights import assert_same


def copy_of(format_, folder):
    """A copy, less the addresses of the run that made it: other tests may have those ports now."""
    shutil.copytree(FROZEN / str(format_), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("peers", "port"))
    (folder / "invite").write_text(without_addresses((folder / "trainer/invite").read_text()))
    return folder


@pytest.fixture
def stored(tmp_path):
    return copy_of(1, tmp_path)


def weights(stored, version):
    return load_file(stored / f"version-{version}.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_invite(stored):
    text = (stored / "trainer/invite").read_text().strip()
    assert Invite.decode(text).encode() == text and Invite.decode(text).addresses[0].host == "127.0.0.1"


def test_the_patch_file(stored):
    state = weights(stored, 2)
    p2psync.apply(state, (stored / "2-to-3.patch").read_bytes())
    assert_same(state, weights(stored, 3))


@pytest.mark.parametrize("home", ["follower", "relay"])
def test_a_followers_and_a_relays_home(nodes, stored, home):
    kept = [it["version"] for it in json.loads(nodes.run("export", "--list", "--json", "--home", home)[0])["versions"]]
    assert kept[-4:] == list(range(VERSIONS - 3, VERSIONS + 1)) and any(stored.glob("*/kept/*"))
    nodes.run("export", kept[0], "--home", home, "-o", "oldest")
    subscriber = nodes.subscriber(stored / "invite", home, listen=[])
    assert subscriber.position == (1, 0, VERSIONS)
    assert_same(subscriber.state_dict(), weights(stored, VERSIONS))
    assert subscriber.files() == {"config.json": CONFIG}


def test_the_trainers_home_goes_on_with_its_keys(nodes, stored):
    nodes.run("export", 1, "--home", "trainer", "-o", "first")
    assert_same(load_file(stored / "first/model.safetensors"), weights(stored, 1))
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(stored / "invite", "follower", peers=publisher.addresses)
    assert subscriber.wait(publisher.rollback(2), PATIENCE) == VERSIONS + 1
    assert_same(subscriber.state_dict(), weights(stored, 2))
    publisher.close()
    nodes.run("key", "replace", "--home", "trainer")  # with the root key
    assert nodes.publisher(listen=LOOPBACK).publish(weights(stored, 3)) == VERSIONS + 2


def test_a_watchers_home_remembers_what_it_has_published(stored):
    home = Home(stored / "watcher")
    assert [address.host for address in home.addresses()] == ["127.0.0.1"]
    # The record names the folder where it was made, and the copy has another.
    ((_, record),) = msgpack.unpackb((home / "watched").read_bytes()).items()
    first = stored / "checkpoints/version-1.safetensors"
    (home / "watched").write_bytes(msgpack.packb({first.as_uri(): record}))
    ((_, _, saved_at),) = record[0]
    os.utime(first, ns=(saved_at, saved_at))
    second = Path(shutil.copy(stored / "version-2.safetensors", stored / "checkpoints"))
    assert eventually(Watcher(stored / "checkpoints", home).next_ready) == second


def test_the_mirror(nodes, stored):
    subscriber = nodes.subscriber(stored / "invite", "new", listen=[], mirror=stored / "mirror")
    subscriber.wait(VERSIONS, PATIENCE)
    assert_same(subscriber.state_dict(), weights(stored, VERSIONS))


def test_the_mirror_is_as_its_specification_says(stored):
    """By protocol/mirror.md alone, down to the first snapshot's block."""
    invite = Invite.decode((stored / "invite").read_text())
    folder = stored / "mirror" / ("p2psync-" + blake3(b"p2psync mirror\0" + invite.swarm).hexdigest(8))

    def read(name):
        data = (folder / name).read_bytes()
        label = data[:28]
        check = data[28:32]
        salt = data[32:64]
        sealed = data[64:]
        assert label == b"P2PSYNCM" + struct.pack("<IQ", 1, 0) + invite.subkey("mirror fingerprint")[:8]
        assert check == blake3(label).digest(4)
        cipher = AESGCM(blake3(salt, key=invite.subkey("mirror")).digest())
        return msgpack.unpackb(cipher.decrypt(bytes(12), sealed, label + check + name.encode()))

    def stem(seal):
        return "-".join(map(str, [0, *open_seal(seal, invite.root_key).position, blake3(seal).hexdigest(8)]))

    head, number = read("head")
    snapshots, patches = read(f"{stem(head)}.index.{number}")
    assert patches[-1][0] == head and len(read(f"{stem(head)}.patch")[0]) == open_seal(head, invite.root_key).parts
    (payloads,) = read(f"{stem(snapshots[0][0])}.snapshot.0")
    assert len(payloads) == 6  # five tensors that are not empty, and the config


def test_the_home_of_a_trainer_with_owners(nodes):
    stored = copy_of(2, nodes.folder)
    nodes.run("export", 2, "--home", "trainer", "-o", "second")
    assert_same(load_file(stored / "second/model.safetensors"), weights(stored, 2))
    publisher = nodes.publisher()
    partial = nodes.subscriber(stored / "invite", "partial", only="second", peers=publisher.addresses)
    assert_same(partial.state_dict(), {"second": weights(stored, 3)["second"]})
    assert partial.wait(publisher.rollback(1), PATIENCE) == 4
    assert_same(partial.state_dict(), {"second": weights(stored, 1)["second"]})


def test_a_mirror_of_indexed_patches(nodes):
    stored = copy_of(2, nodes.folder)
    subscriber = nodes.subscriber(stored / "invite", "new", listen=[], mirror=stored / "mirror")
    subscriber.wait(3, PATIENCE)
    assert_same(subscriber.state_dict(), weights(stored, 3))
    assert subscriber.files() == {"config.json": CONFIG}


def test_a_newer_home_patch_or_invite_says_to_upgrade(nodes, stored):
    (stored / "follower/format").write_text("p2psync home 999\n")
    patch = bytearray((stored / "2-to-3.patch").read_bytes())
    patch[len(MAGIC)] = 255
    (stored / "newer.patch").write_bytes(patch)
    (stored / "newer-invite").write_text("p2psync999_" + (stored / "invite").read_text().partition("_")[2])
    before = contents(stored)
    for words in [
        ("join", "invite", "--home", "follower", "--listen", "none"),
        ("export", "--list", "--home", "follower"),
        ("inspect", "newer.patch"),
        ("join", "newer-invite", "--home", "relay", "--listen", "none"),
    ]:
        assert "upgrade p2psync" in nodes.fails(*words)
    assert contents(stored) == before


def test_a_newer_peer_record_or_key_says_to_upgrade(stored):
    invite = Invite.decode((stored / "invite").read_text())
    with pytest.raises(p2psync.Error, match="upgrade p2psync on this node"):
        handshake.check_hello(pack(handshake.Hello((999,), (), b"", b"")), invite, "them", "us")
    (seal,) = unpack_untyped((stored / "follower/evidence").read_bytes(), "evidence")
    assert open_seal(seal, invite.root_key).position.generation == 1
    with pytest.raises(p2psync.FormatError, match="upgrade p2psync"):
        open_seal(pack([999, *unpack_untyped(seal, "a seal")[1:]]), invite.root_key)
    key, raw_grant = read_key_file(stored / "trainer/trainer.key")
    grant = base64.b64encode(pack([999, *unpack_untyped(raw_grant, "a grant")[1:]])).decode()
    (stored / "newer.key").write_text(
        f"{encode_key(key)}-----BEGIN P2PSYNC GRANT-----\n{grant}\n-----END P2PSYNC GRANT-----\n"
    )
    with pytest.raises(p2psync.HomeError, match="upgrade p2psync"):
        read_credentials(stored / "newer.key", invite.root_key)
