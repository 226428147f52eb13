"""Real nodes with a mirror in a folder, which some read over HTTP. Unless a test says so, none can dial another."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.errors import ReplacedError, UsageError
from p2psync.node.mirror.encrypted_bucket import mirrored_version
from p2psync.protocol.invite import Invite
from p2psync.protocol.mirror.writer_plan import PATCHES_PER_SNAPSHOT
from tests.node.mirror.servers import serving, web_server
from tests.node.mirror.support import TWO_BLOCKS, mirror_of, mirrored, reaches, swarm_folder
from tests.support.processes import PATIENCE, eventually, free_port, read_until
from tests.support.weights import Run

pytestmark = pytest.mark.mirror


@pytest.fixture
def alone(tmp_path):
    return {"listen": [], "mirror": tmp_path / "mirror"}


def test_a_reader_follows_from_the_mirror_alone_through_restarts_and_pruning(nodes, alone):
    run = Run()
    publisher = nodes.publisher(**alone)
    folder = alone["mirror"] / swarm_folder(publisher)
    folder.mkdir(parents=True)
    foreign = [folder / "notes.txt", folder / "9-0-0-1-0123456789abcdef.patch", alone["mirror"] / "head"]
    for path in foreign:
        path.write_text("not ours")
    unreachable = {"peers": [f"127.0.0.1:{free_port()}"]}
    reader = nodes.subscriber(publisher.invite, **alone, **unreachable)
    eventually(lambda: "holds no version of this swarm" in (reader.status()["problem"] or ""))
    for version in range(1, 4):
        publisher.publish(state := run.step())
        reaches(reader, version, state)
    status = reader.status()
    assert (status["problem"], status["peers"], status["mirror"]["version"]) == (None, [], 3)
    assert (nodes.folder / "worker/invite").read_text().strip() == publisher.invite
    assert not any(b"layer.weight" in path.read_bytes() for path in folder.iterdir())
    reader.close()
    publisher.close()

    publisher = nodes.publisher(**alone)
    state = mirrored(publisher, run.step())
    reaches(reader := nodes.subscriber(publisher.invite, **alone), 4, state)
    assert mirror_of(publisher)["bytes_sent"] < 50_000 and mirror_of(reader)["bytes_received"] < 50_000
    reader.close()

    for _ in range(2 * PATCHES_PER_SNAPSHOT + 20):
        publisher.publish(state := run.step(1e-8))
    eventually(lambda: mirror_of(publisher)["version"] == publisher.version)
    eventually(lambda: not [*folder.glob("0-0-0-1-*"), *folder.glob("0-0-0-2-*")])
    assert all(path.read_text() == "not ours" for path in foreign)
    reaches(reader := nodes.subscriber(publisher.invite, **alone), publisher.version, state)
    assert reader.status()["skipped"][0] == 4


def test_a_newcomer_with_a_base_takes_patches_and_a_relay_passes_on_what_it_reads(nodes, alone):
    run = Run(shapes=TWO_BLOCKS)
    publisher = nodes.publisher(**alone)
    publisher.publish(base := run.state())
    for _ in range(2):
        publisher.publish(state := run.step())
    eventually(lambda: mirror_of(publisher)["version"] == 3)
    reaches(reader := nodes.subscriber(publisher.invite, base=base, **alone), 3, state)
    assert mirror_of(reader)["bytes_received"] < 500_000
    other_base = base | {"trained": base["trained"] + 1}
    reaches(reader := nodes.subscriber(publisher.invite, "other", base=other_base, **alone), 3, state)
    assert 4e6 < mirror_of(reader)["bytes_received"] < 0.7 * mirror_of(publisher)["bytes_sent"]

    address = f"127.0.0.1:{free_port()}"
    nodes.start("relay", publisher.invite, "--home", "relay", "--listen", address, "--mirror", alone["mirror"])
    behind = nodes.subscriber(publisher.invite, "behind", listen=[], peers=[address])
    reaches(behind, 3, state)
    publisher.publish(state := run.step(1.0))  # a patch of two blocks
    reaches(behind, 4, state)
    assert mirror_of(behind) is None


def test_peers_come_first_and_a_mirror_can_be_added_to_a_run(nodes, alone):
    run = Run()
    publisher = nodes.publisher()
    for _ in range(3):
        publisher.publish(state := run.step())
    publisher.close()
    publisher = nodes.publisher(mirror=alone["mirror"])
    eventually(lambda: mirror_of(publisher)["version"] == 3)
    reader = nodes.subscriber(publisher.invite, mirror=alone["mirror"])
    reaches(reader, 3, state)
    before = mirror_of(reader)["bytes_received"], reader.status()["bytes_received"]
    for version in range(4, 9):
        reaches(reader, version, mirrored(publisher, run.step(1e-3)))
    assert mirror_of(reader)["bytes_received"] - before[0] < (reader.status()["bytes_received"] - before[1]) / 2

    reader.close()
    publisher.close()
    publisher = nodes.publisher(**alone)
    readers = [nodes.subscriber(publisher.invite, mirror=alone["mirror"])]
    readers.append(nodes.subscriber(publisher.invite, "second", peers=readers[0].addresses, mirror=alone["mirror"]))
    publisher.publish(state := run.step())
    for reader in readers:  # each has a neighbour, which has nothing for it
        reaches(reader, 9, state)


def test_a_takeover_from_the_mirror_stops_the_old_trainer(nodes, alone):
    run = Run()
    old = nodes.publisher(**alone)
    for _ in range(2):
        state = mirrored(old, run.step())
    folder = alone["mirror"] / swarm_folder(old)
    reaches(reader := nodes.subscriber(old.invite, **alone), 2, state)
    received = mirror_of(reader)["bytes_received"]
    old_head = (folder / "head").read_bytes()
    new = nodes.publisher("new", invite=old.invite, key=nodes.folder / "trainer/root.key", takeover=True, **alone)
    reaches(reader, 3, state := mirrored(new, run.step()))
    assert reader.position == (0, 1, 3) and mirror_of(reader)["bytes_received"] - received < 200_000
    eventually(lambda: old.status()["failure"])
    with pytest.raises(ReplacedError):
        old.publish(state)

    eventually(lambda: list(folder.glob("0-0-1-*.snapshot")))
    new.close()
    (folder / "head").write_bytes(old_head)  # even this must not set it writing again
    before = sorted(folder.iterdir())
    polled = mirror_of(old)
    eventually(lambda: mirror_of(reader)["version"] == 2 and mirror_of(old)["version"] != 3)
    assert sorted(folder.iterdir()) == before and mirror_of(old)["bytes_sent"] == polled["bytes_sent"]
    assert reader.position == (0, 1, 3)


def test_a_rotated_secret_shuts_the_old_invite_out(nodes, alone):
    run = Run()
    publisher = nodes.publisher(**alone)
    reaches(reader := nodes.subscriber(publisher.invite, **alone), 1, mirrored(publisher, run.step()))
    publisher.close()
    nodes.run("key", "rotate-secret", "--home", "trainer")
    publisher = nodes.publisher(**alone)
    state = mirrored(publisher, run.step())
    eventually(lambda: "secret has been rotated" in (reader.status()["problem"] or ""))
    eventually(lambda: not list((alone["mirror"] / swarm_folder(publisher)).glob("0-*")))
    assert reader.version == 1
    reader.close()
    reaches(nodes.subscriber(publisher.invite, **alone), 2, state)


def test_what_a_mirror_or_a_home_loses_is_mended(nodes, alone):
    run = Run()
    publisher = nodes.publisher(**alone)
    mirrored(publisher, run.step())
    shutil.rmtree(alone["mirror"])
    eventually(lambda: list(alone["mirror"].glob("*/*.snapshot")))
    for _ in range(2):
        state = mirrored(publisher, run.step())
    reaches(reader := nodes.subscriber(publisher.invite, **alone), 3, state)
    reader.close()
    for pack in (nodes.folder / "worker/snapshot").glob("*.pack"):
        os.truncate(pack, pack.stat().st_size // 2)
    reaches(reader := nodes.subscriber(publisher.invite, **alone), 3, state)

    # This one's home starts at version 3, to which the mirror's snapshot can only be rolled.
    source = nodes.subscriber(publisher.invite, "source", mirror=alone["mirror"])
    source.wait(3, timeout=PATIENCE)
    late = nodes.subscriber(publisher.invite, "late", listen=[], peers=source.addresses)
    late.wait(3, timeout=PATIENCE)
    late.close()
    source.close()
    for pack in (nodes.folder / "late/snapshot").glob("*.pack"):
        os.truncate(pack, pack.stat().st_size // 2)
    reaches(nodes.subscriber(publisher.invite, "late", **alone), 3, state)


def test_commands_use_http_past_a_cache_and_show_no_secret(nodes, alone):
    run = Run()
    paths = []
    publisher = nodes.publisher(**alone, linger=PATIENCE)
    with web_server(alone["mirror"], paths) as server:
        url = server.url.replace("//", "//user:hunter2@") + "/?token=s3cr3t"
        command = ("join", publisher.invite, "--home", "worker", "--listen", "none", "--mirror", url, "--until", 2)
        join = nodes.start(*command)
        publisher.publish(run.step())
        read_until(join, "Verified version 1")
        status = nodes.run("status", "--home", "worker", "--json")[0]
        publisher.publish(run.step())
        publisher.close()  # straight away
        assert mirrored_version(str(alone["mirror"]), Invite.decode(publisher.invite)) == 2
        out, err = join.communicate(timeout=PATIENCE)
    assert join.returncode == 0 and json.loads(status)["mirror"]["version"] == 1
    assert all("token=s3cr3t" in path for path in paths)
    said = status + out + err + (nodes.folder / "worker/node.log").read_text()
    assert "hunter2" not in said and "s3cr3t" not in said
    with pytest.raises(UsageError, match="read-only"):
        nodes.publisher("other", mirror=url)


def test_a_mirror_that_fails_or_hangs_holds_nothing_up(nodes, caplog):
    (blocked := nodes.folder / "file").touch()
    run = Run()
    publisher = nodes.publisher(mirror=blocked / "mirror", linger=0.2)
    released = threading.Event()

    class Hanging(BaseHTTPRequestHandler):
        def do_GET(self):
            released.wait(PATIENCE)

    with serving(Hanging) as server:
        reader = nodes.subscriber(publisher.invite, mirror=server.url)
        for version in range(1, 4):
            publisher.publish(state := run.step())
            reaches(reader, version, state)
        assert reader.status()["problem"] is None
        process = reader._session._process
        reader.close()
        assert process.exit_status() == 0
        released.set()
    eventually(lambda: "Not a directory" in (publisher.status()["problem"] or ""))
    publisher.close()
    assert "the mirror lacks version 3" in caplog.text


def test_the_publish_command_fills_a_mirror_within_its_rate_limit(nodes, alone):
    save_file(state := Run().state(), nodes.folder / "model.safetensors")
    flags = ("--home", "trainer", "--listen", "none", "--mirror", "mirror", "--max-upload", "100kbit")
    slow = nodes.start("publish", "model.safetensors", *flags)
    read_until(slow, "Serving until stopped")
    slow.terminate()  # a megabyte takes over a minute at that rate
    assert "the mirror lacks version 1" in slow.communicate(timeout=PATIENCE)[1] and slow.returncode == 0
    with p2psync.Publisher(nodes.folder / "trainer", **alone, max_upload="50Mbit", linger=PATIENCE) as publisher:
        invite = publisher.invite
    reaches(nodes.subscriber(invite, **alone, max_download="50Mbit"), 1, state)


def test_a_patch_that_cannot_fit_is_not_downloaded(nodes, alone):
    def noise():
        return {"w": torch.randint(256, (4_000_000,), dtype=torch.uint8)}

    publisher = nodes.publisher(**alone)
    first = mirrored(publisher, noise())
    subscriber = nodes.subscriber(publisher.invite, **alone, max_disk="9.5 MB")
    reaches(subscriber, 1, first)
    mirrored(publisher, noise())
    eventually(lambda: subscriber.status()["reason"] == "disk_limit")
    assert mirror_of(subscriber)["bytes_received"] < 4_500_000


def test_workers_behind_a_node_that_reads_the_mirror_stop_missing_the_trainer(nodes, alone):
    run = Run()
    publisher = nodes.publisher(**alone)
    reader = nodes.subscriber(publisher.invite, "reader", mirror=alone["mirror"])
    worker = nodes.subscriber(publisher.invite, peers=reader.addresses)
    eventually(lambda: worker.status()["reason"] == "no_trainer")
    reaches(worker, 1, mirrored(publisher, run.state()))
    eventually(lambda: worker.status()["problem"] is None)
    publisher.close()
    shutil.rmtree(alone["mirror"])
    eventually(lambda: reader.status()["reason"] == "mirror")
