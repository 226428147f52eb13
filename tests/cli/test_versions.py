"""Export, rollback and the limit on disk, with real nodes."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

import p2psync
from p2psync.ipc.connection import status_if_running
from p2psync.store.disk.audit import audit
from p2psync.store.home.home import Home
from tests.support.disk import read_image
from tests.support.keeping import bytes_in, rebuilds
from tests.support.models import nudge, save_tiny, tiny_model
from tests.support.processes import LOOPBACK, PATIENCE, eventually, read_until
from tests.support.weights import Run, assert_same, clone

pytestmark = pytest.mark.operations

WITHOUT_TORCH = ("-c", "import sys; sys.modules['torch'] = None; from p2psync.cli.main import main; main()")


def start_relay(nodes, *flags):
    nodes.start("relay", nodes.folder / "trainer" / "invite", "--home", "relay", "--listen", LOOPBACK, *flags)
    return Home(nodes.folder / "relay")


def reach(home, version):
    return eventually(lambda: (status := status_if_running(home)) and status.version == version and status)


def test_export_and_rollback_give_the_model_of_an_earlier_step(nodes, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    tokens = torch.arange(20)[None]
    logits = {}
    roots = {}
    publisher = nodes.publisher(files=save_tiny(tmp_path / "files", model), keep_versions=20)
    relay = start_relay(nodes)
    worker = nodes.subscriber(publisher.invite)
    for version in range(1, 5):
        publisher.publish(nudge(model, version), step=10 * version)
        worker.wait(version, PATIENCE)
        status = reach(relay, version)
        logits[version], roots[version] = model(tokens).logits, worker.status()["root"]
    assert (status.kept_versions, status.oldest_kept) == (4, 1)
    assert eventually(lambda: 0 < bytes_in(relay.path) - status_if_running(relay).disk_bytes < 5000)

    listed = json.loads(nodes.run("export", "--list", "--json", "--home", "worker")[0])["versions"]
    assert [(it["version"], it["step"], it["root"]) for it in listed] == [(it, 10 * it, roots[it]) for it in roots]
    nodes.run("export", 2, "--home", "relay", "-o", "two", program=WITHOUT_TORCH)
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "two")(tokens).logits, logits[2])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "two").chat_template
    assert "which keeps 1 to 4" in nodes.fails("export", 9, "--home", "trainer", "-o", "nine")
    assert "only a trainer can roll back" in nodes.fails("rollback", 2, "--home", "worker")

    assert "Version 5 has the weights of version 2 (step 20)" in nodes.run("rollback", 2, "--home", "trainer")[0]
    worker.wait(5, PATIENCE)
    status = worker.status()
    assert (status["root"], status["patch"]["step"]) == (roots[2], 20)
    assert status["patch"]["patch_bytes"] < status["patch"]["dense_bytes"] / 2
    worker.wait(publisher.publish(model), PATIENCE)
    assert (worker.version, worker.status()["root"]) == (6, roots[4])

    publisher.dtype = "bfloat16"
    publisher.files = {}
    publisher.publish(model)
    worker.wait(publisher.rollback(3), PATIENCE)
    assert (worker.version, worker.status()["root"]) == (8, roots[3])
    with pytest.raises(p2psync.NotKeptError, match="1 to 8"):
        publisher.rollback(12)


def test_a_stopped_home_exports_and_rolls_back_without_losing_versions(nodes, tmp_path):
    run = Run()
    states = {}
    with nodes.publisher(keep_versions=12) as publisher:
        for version in range(1, 13):
            publisher.publish(states.setdefault(version, run.step(0.02)))  # dense, so compactions come often
            eventually(lambda: len(list(tmp_path.glob("trainer/log/*"))) <= 5)
    before = read_image(tmp_path / "trainer")
    nodes.run("export", "--home", "trainer", "-o", "last.safetensors")
    assert "already exists" in nodes.fails("export", 1, "--home", "trainer", "-o", "last.safetensors")
    assert_same(load_file(tmp_path / "last.safetensors"), states[12])
    assert read_image(tmp_path / "trainer") == before and "kept/1" in before
    command = nodes.start("rollback", 1, "--home", "trainer", "--listen", LOOPBACK)
    read_until(command, "serves until stopped")
    worker = nodes.subscriber(tmp_path / "trainer" / "invite")
    assert worker.wait(13, PATIENCE) == 13
    assert_same(worker.state_dict(), states[1])
    command.terminate()
    assert command.wait(PATIENCE) == 0
    assert rebuilds(Home(tmp_path / "trainer"), 1, states[1])


def test_homes_stay_under_their_limit_and_can_be_read_while_versions_keep_coming(nodes, tmp_path):
    run, states, limit = Run(), {}, 4_700_000  # 2.7 times the model
    publisher = nodes.publisher(max_disk=limit, keep_versions=40)
    relay = start_relay(nodes, "--max-disk", "4.7MB")
    worker = nodes.subscriber(publisher.invite, max_disk=limit)
    homes = [Home(tmp_path / name) for name in ("trainer", "worker", "relay")]
    is_over = threading.Event()
    bases = set()
    publisher.publish(states.setdefault(1, run.state()))
    worker.wait(1, PATIENCE)
    reach(relay, 1)

    def measure():
        peak = 0
        while not is_over.wait(0.002):
            # Two counts must agree, since one that runs beside a compaction adds up files that never met.
            peak = max(peak, *(min(bytes_in(home.path), bytes_in(home.path)) for home in homes))
            bases.update(tmp_path.glob("*/snapshot/*.base"))
        return peak

    def read():
        count = 0
        while not is_over.wait(0.02):
            result = audit(homes[0])
            assert not result.findings
            count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        peak = pool.submit(measure)
        audits = pool.submit(read)
        try:
            for version in range(2, 42):
                publisher.publish(states.setdefault(version, clone(run.step(0.02 if version % 10 == 0 else 1e-5))))
                if version % 4 == 0:
                    worker.wait(version, PATIENCE)
            worker.wait(41, PATIENCE)
            reach(relay, 41)
        finally:
            is_over.set()
    assert 0.8 * limit < peak.result() <= limit
    assert audits.result() > 3
    assert all(sum(home.path in base.parents for base in bases) > 2 for home in homes)
    assert all(rebuilds(home, 41, states[41]) for home in homes)


def test_a_limit_too_small_for_the_model_is_refused_with_the_size_that_it_needs(nodes):
    publisher = nodes.publisher(max_disk="1 MB")
    publisher.publish(small := {"bias": torch.ones(3)})
    worker = nodes.subscriber(publisher.invite, max_disk="2 MB")
    worker.wait(1, PATIENCE)
    with pytest.raises(p2psync.NoRoomError, match="max_disk is 1,000,000 bytes") as refusal:
        publisher.publish(state := Run().state())
    assert (publisher.status()["version"], publisher.status()["reason"]) == (1, "disk_limit")
    publisher.close()
    nodes.publisher(max_disk=re.search("at least (.*?B)", str(refusal.value))[1]).publish(state)
    with pytest.raises(p2psync.NoRoomError, match="max_disk is 2,000,000 bytes"):
        worker.wait(2, PATIENCE)
    assert_same(worker.state_dict(), small)


def test_rollback_past_a_dense_update_keeps_what_only_the_log_had(nodes, tmp_path):
    run = Run()
    states = {}
    with nodes.publisher(keep_versions=20) as publisher:
        for version in range(1, 8):
            publisher.publish(states.setdefault(version, run.step(0.05 if version > 4 else 1e-5)))
    command = nodes.start("rollback", 4, "--home", "trainer", "--listen", LOOPBACK)
    read_until(command, "serves until stopped")
    eventually(lambda: list(tmp_path.glob("trainer/snapshot/0-0-8.base")))  # which that patch has brought on
    command.terminate()
    assert command.wait(PATIENCE) == 0
    assert all(rebuilds(Home(tmp_path / "trainer"), version, state) for version, state in states.items())


def test_a_relay_with_no_room_for_a_patch_says_so_once_and_stays(nodes, tmp_path):
    def noise():
        return {"w": torch.randint(256, (4_000_000,), dtype=torch.uint8)}

    publisher = nodes.publisher()
    publisher.publish(noise())
    relay = start_relay(nodes, "--max-disk", "9.5MB")
    reach(relay, 1)
    publisher.publish(noise())
    eventually(lambda: [node["reason"] for node in publisher.status()["nodes"]] == ["disk_limit"])
    assert "leaves room for any patch" in eventually(lambda: status_if_running(relay).failure).message
    refused_at = status_if_running(relay).bytes_received
    eventually(lambda: status_if_running(relay).bytes_received > refused_at + 50_000)  # it has tried again
    assert (relay / "node.log").read_text().count("ERROR") == 1
