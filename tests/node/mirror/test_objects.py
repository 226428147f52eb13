"""Locations, encryption and the checks on what a mirror holds, with no node."""

import importlib.util
import json
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import fsspec.config
import pytest

from p2psync.errors import FormatError, MissingExtraError, NetworkError, UsageError
from p2psync.node.mirror.encrypted_bucket import EncryptedBucket, index_name, mirrored_version
from p2psync.options.checks import check_mirror
from p2psync.options.mirror_location import Location
from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror import cipher, object_bodies
from p2psync.protocol.mirror.cipher import MirrorCipher, SupersededError
from p2psync.protocol.mirror.object_bodies import Head, Index, IndexItem
from p2psync.protocol.mirror.object_names import HEAD, folder_of
from tests.node.mirror.servers import serving, web_server
from tests.support.lab import ROOT, author, open_replica
from tests.support.processes import free_port
from tests.support.weights import Run

INVITE = Invite(ROOT, bytes(32), 1)
SALT = bytes(range(32))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Three seals, and the patch of each."""
    run = Run(shapes={"w": (200, 100)})
    replica = open_replica(tmp_path_factory.mktemp("home"))
    seals = [author(replica, run.step(1e-2), bytes([number]) * 16) for number in range(3)]
    return seals, [replica.log.find(seal.attempt) for seal in seals]


@pytest.fixture
def bucket(tmp_path):
    return EncryptedBucket(Location.parse(tmp_path), INVITE)


@pytest.mark.parametrize(
    "given",
    [
        *("", " ", "a\nb", 7, "ftp://user:hunter2@host/x", "s3:/bucket", "s3://", "file://relative"),
        *("s3://key:hunter2@bucket/x", "s3://key:hunter2/more@bucket", "s3://bucket?secret=hunter2", "s3://b//x"),
        *("hf://owner/model", "hf://buckets/owner", "simplecache::s3://hunter2"),
        *("http://", "https://user:hunter2@", "http://user:hunter2/x@host", "http://host:99999", "http://[::1"),
    ],
)
def test_a_wrong_location_is_refused_and_not_quoted(given):
    with pytest.raises(UsageError, match="mirror") as error:
        check_mirror(given)
    assert "hunter2" not in str(error.value)


def test_locations_have_one_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check_mirror("a b") == check_mirror(f"file://{tmp_path}/a%20b") == str(tmp_path / "a b")
    assert check_mirror("S3://bucket/run/") == "s3://bucket/run"
    assert str(Location.parse("https://me:hunter2@host:8/private?sig=abcd")) == "https://host:8"


def test_a_missing_back_end_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for url, extra in [("s3://bucket", "'s3' extra"), ("https://host", "'http' extra")]:
        with pytest.raises(MissingExtraError, match=extra):
            check_mirror(url)


def test_no_changed_byte_passes_or_is_taken_for_a_newer_writer():
    data = MirrorCipher(INVITE).encrypt("name", b"weights", SALT)
    assert MirrorCipher(INVITE).decrypt("name", data) == b"weights" and b"weights" not in data
    flipped = [data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*flipped, *(data[:length] for length in range(len(data)))]:
        with pytest.raises(FormatError, match="is damaged"):
            MirrorCipher(INVITE).decrypt("name", damaged)
    with pytest.raises(FormatError, match="is damaged"):
        MirrorCipher(INVITE).decrypt("another name", data)


def test_other_secrets_and_formats_are_told_apart():
    ours = MirrorCipher(INVITE)
    for generation in (1, 2):
        newer = MirrorCipher(replace(INVITE, secret=b"x" * 32, secret_generation=generation))
        with pytest.raises(SupersededError, match="new invite"):
            ours.decrypt(HEAD, newer.encrypt(HEAD, b"", SALT))
    with pytest.raises(FormatError, match="before the swarm's secret was rotated") as error:
        newer.decrypt(HEAD, ours.encrypt(HEAD, b"", SALT))
    assert not isinstance(error.value, SupersededError)
    data = MirrorCipher(INVITE).encrypt(HEAD, b"", SALT, cipher.FORMAT + 1)
    with pytest.raises(SupersededError, match="upgrade p2psync"):
        ours.decrypt(HEAD, data)


def test_one_name_never_gets_one_key_twice_and_others_may_read_the_folder(bucket, tmp_path):
    path = tmp_path / folder_of(INVITE) / "name"
    written = set()
    for _ in range(2):
        bucket.write("name", bytes(64))
        written.add(path.read_bytes()[-80:])
    assert len(written) == 2 and bucket.list_sizes() == {"name": 64}
    assert path.stat().st_mode & path.parent.stat().st_mode & 0o044 == 0o044


def test_a_huge_object_is_not_read_to_its_end(bucket, tmp_path):
    bucket.write(HEAD, b"")
    with open(tmp_path / folder_of(INVITE) / HEAD, "ab") as file:
        file.truncate(1 << 40)

    class Endless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            while True:
                self.wfile.write(bytes(1 << 16))

    with serving(Endless) as server:
        for location in (str(tmp_path), server.url):
            with pytest.raises(FormatError, match="longer than it can be"):
                mirrored_version(location, INVITE)


def test_the_version_is_read_from_a_folder_over_http_and_from_a_stand_in_hub(bucket, versions, tmp_path, monkeypatch):
    seals, _ = versions
    monkeypatch.setitem(fsspec.config.conf, "hf", hub_options := {"token": False})
    (tmp_path / "api/buckets/me").mkdir(parents=True)
    about = {"id": "me/runs", "private": True, "createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
    (tmp_path / "api/buckets/me/runs").write_text(json.dumps(about))
    (tmp_path / "buckets/me/runs").mkdir(parents=True)
    (tmp_path / "buckets/me/runs/resolve").symlink_to(tmp_path)
    with web_server(tmp_path, []) as server:
        hub_options["endpoint"] = server.url
        locations = [str(tmp_path), server.url, "hf://buckets/me/runs"]
        for location in locations:
            with pytest.raises(FormatError, match="holds no version of this swarm"):
                mirrored_version(location, INVITE)
        head = Head(seals[1], 5)
        stored = [IndexItem(seal, 1, 1) for seal in seals]
        bucket.write(index_name(INVITE, head), object_bodies.encode_index(Index(stored[:1], stored[1:2])))
        bucket.write(HEAD, object_bodies.encode_head(head))
        assert [mirrored_version(location, INVITE) for location in locations] == [2, 2, 2]


def test_errors_show_no_secret_of_a_url():
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(403, "s3cr3t is no good")
            self.end_headers()

    with serving(Refusing) as server:
        for port, cause in [(server.server_port, "403"), (free_port(), "Connect")]:
            with pytest.raises(NetworkError, match=cause) as error:
                mirrored_version(f"http://me:hunter2@127.0.0.1:{port}/hidden?token=s3cr3t", INVITE)
            assert not any(secret in str(error.value) for secret in ("hunter2", "s3cr3t", "hidden"))


def test_what_a_member_encrypts_must_still_be_what_the_trainer_signed(versions):
    seals, patches = versions
    first, second, third = (IndexItem(seal, 1, 1) for seal in seals)
    with pytest.raises(FormatError, match="forged"):
        object_bodies.open_head(object_bodies.encode_head(Head(seals[0], 0)), bytes(reversed(ROOT)))
    for index in (Index([first], [third]), Index([first], [second]), Index([second, first], [third])):
        with pytest.raises(FormatError, match="does not lead to its head"):
            object_bodies.open_index(object_bodies.encode_index(index), seals[2], ROOT)
    body = object_bodies.encode_items(part.raw for part in patches[1].parts)
    (places,) = object_bodies.patch_blocks(object_bodies.open_parts(body, seals[1], ROOT))
    with pytest.raises(FormatError, match="not those of its seal"):
        object_bodies.open_parts(body, seals[2], ROOT)
    block = b"".join(patches[1].read_chunk(index) for _, index in places)
    assert b"".join(object_bodies.open_patch_block(block, places)) == block
    for false in (block[:-1], block[:-1] + bytes([block[-1] ^ 1])):
        with pytest.raises(FormatError, match="not what the trainer signed"):
            object_bodies.open_patch_block(false, places)
