"""Real nodes and a real S3 server, with faults between them. No node can dial another, unless a test says so."""

import os
import signal
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.node.mirror.servers import KEY, SECRET, proxy_to, seaweedfs
from tests.node.mirror.support import TWO_BLOCKS, mirror_of, mirrored, reaches, swarm_folder
from tests.support.processes import PATIENCE, eventually, without_addresses
from tests.support.weights import Run

pytestmark = pytest.mark.mirror


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import s3fs

    with pytest.MonkeyPatch.context() as patch, seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        endpoint = f"http://127.0.0.1:{port}"
        files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)

        def takes_objects():
            with suppress(OSError):
                files.makedirs("runs", exist_ok=True)
                return files.pipe_file("runs/probe", b"x" * 4096)

        eventually(takes_objects)
        yield SimpleNamespace(port=port, files=files)


@pytest.fixture
def s3(server, no_real_account, monkeypatch, tmp_path):
    """Nodes go through the proxy, and the test's own `files` do not."""
    with proxy_to(server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.files = server.files
        proxy.prefix = f"runs/{tmp_path.name}"
        proxy.alone = {"listen": [], "mirror": f"s3://{proxy.prefix}"}
        yield proxy


def objects(s3, pattern):
    return s3.files.glob(f"{s3.prefix}/*/{pattern}")


def damage(s3, path):
    sound = s3.files.cat_file(path)
    s3.files.pipe_file(path, sound[:-99] + bytes([sound[-99] ^ 1]) + sound[-98:])
    return sound


def test_an_outage_holds_up_neither_the_trainer_nor_its_peers(nodes, s3):
    run = Run()
    publisher = nodes.publisher(mirror=s3.alone["mirror"])
    invite = without_addresses(publisher.invite)
    peer = nodes.subscriber(publisher.invite, "peer")
    reader = nodes.subscriber(invite, **s3.alone)
    reaches(reader, 1, first := mirrored(publisher, run.step()))
    s3.harm = lambda method, path: "refuse"
    for version in range(2, 12):  # so much change that the log moves on
        publisher.publish(state := run.step(1e-2))
        reaches(peer, version, state)
    eventually(lambda: mirror_of(publisher)["problem"] and "cannot be read" in (reader.status()["problem"] or ""))
    reaches(reader, 1, first)
    s3.harm = lambda method, path: None
    reaches(reader, 11, state)
    eventually(lambda: not publisher.status()["problem"] and not reader.status()["problem"])


def test_an_interrupted_upload_is_never_shown_and_resumes(nodes, s3):
    cuts = []

    def cut_the_second_block(method, path):
        if method == "PUT" and path.endswith(".snapshot.1"):
            cuts.append(path)
            return "cut"
        return None

    s3.harm = cut_the_second_block
    run = Run(shapes=TWO_BLOCKS)
    publisher = nodes.publisher(**s3.alone)
    publisher.publish(state := run.state())
    eventually(lambda: cuts and objects(s3, "*.snapshot.0"))
    os.kill(publisher.status()["pid"], signal.SIGKILL)
    publisher.close()
    assert not objects(s3, "head") and not objects(s3, "*.snapshot.1")
    s3.harm = lambda method, path: None
    s3.served[:] = []
    publisher = nodes.publisher(**s3.alone)
    reaches(nodes.subscriber(publisher.invite, **s3.alone), 1, state)
    written = [path.rpartition("/")[2].partition(".")[2] for method, path, _ in s3.served if method == "PUT"]
    assert [name for name in written if name.startswith("snapshot.")] == ["snapshot.1"]


def test_a_stale_head_takes_no_node_back_and_is_mended(nodes, s3):
    run = Run()
    publisher = nodes.publisher(**s3.alone)
    reader = nodes.subscriber(publisher.invite, **s3.alone)
    head = f"{s3.prefix}/{swarm_folder(publisher)}/head"
    mirrored(publisher, run.step())
    stale = s3.files.cat_file(head)
    mirrored(publisher, run.step())
    reaches(reader, 3, state := mirrored(publisher, run.step()))
    publisher.close()
    reader.close()
    s3.files.pipe_file(head, stale)
    reader = nodes.subscriber(publisher.invite, **s3.alone)
    eventually(lambda: mirror_of(reader)["version"] == 1)
    reaches(reader, 3, state)
    s3.files.pipe_file(head, b"")
    eventually(lambda: "head is damaged" in (mirror_of(reader)["problem"] or ""))
    publisher = nodes.publisher(**s3.alone)
    eventually(lambda: mirror_of(reader)["version"] == 3)
    reaches(reader, 4, mirrored(publisher, run.step()))


def test_a_damaged_object_is_refused_and_gone_round(nodes, s3):
    run = Run()
    publisher = nodes.publisher(**s3.alone)
    first = mirrored(publisher, run.step())
    mirrored(publisher, run.step())
    damage(s3, patch := objects(s3, "0-0-0-2-*.patch.0")[0])
    reader = nodes.subscriber(publisher.invite, **s3.alone)
    eventually(lambda: f"{patch.rpartition('/')[2]} is damaged" in (reader.status()["problem"] or ""))
    assert reader.version < 2
    while len(objects(s3, "*.snapshot")) < 2:
        first = mirrored(publisher, run.step(1e-2))
    reaches(reader, publisher.version, first)

    s3.files.pipe_file(patch, b"x")  # so that the way through the first snapshot ends early
    newest = max(objects(s3, "*.snapshot.0"), key=lambda path: int(path.rpartition("/")[2].split("-")[3]))
    damage(s3, newest)
    late = nodes.subscriber(publisher.invite, "late", **s3.alone)
    eventually(lambda: "is damaged" in (late.status()["problem"] or ""))
    assert late.version < 2


def test_a_snapshot_that_is_pruned_during_a_read_gives_way_to_a_newer_one(nodes, s3):
    run = Run(shapes=TWO_BLOCKS)
    publisher = nodes.publisher(**s3.alone)
    mirrored(publisher, run.state())
    asked = threading.Event()
    pruned = threading.Event()

    def hold_the_second_block(method, path):
        if method == "GET" and "/0-0-0-1-" in path and path.endswith(".snapshot.1"):
            asked.set()
            pruned.wait(PATIENCE)

    s3.harm = hold_the_second_block
    reader = nodes.subscriber(publisher.invite, **s3.alone)
    assert asked.wait(PATIENCE)
    while objects(s3, "0-0-0-1-*.snapshot.1"):
        state = mirrored(publisher, run.step(1.0))
    pruned.set()
    reaches(reader, publisher.version, state)
    assert any(path.endswith(".snapshot.1") and status == 404 for _, path, status in s3.served)
