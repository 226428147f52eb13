"""`python -m tests.release.freeze N` stores what this code writes, as frozen/N. Run it once, when a format is new.

The keys and the invite belong to a swarm that exists nowhere else, and protect nothing.
"""

import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgpack
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import p2psync
from tests.client.owners.trainer import Trainer, each_makes_groups
from tests.support.processes import LOOPBACK, PATIENCE, eventually, free_port
from tests.support.ranks import Job
from tests.support.weights import Run

FROZEN = Path(__file__).with_name("frozen")
KEPT = 24  # fewer versions than this are published, so every one is kept
VERSIONS = 20
CONFIG = b'{"model_type": "frozen"}'

_OF_THAT_RUN_ALONE = ["node.log", "lock", "run", "scratch"]


def _command(folder, *words, stays=False):
    process = subprocess.Popen([sys.executable, "-m", "p2psync", *map(str, words)], cwd=folder)
    assert stays or process.wait() == 0
    return process


def _weights(run, version):
    """Sparse and dense frames, several dtypes, a tie, and from version 3 on another table."""
    state = run.step(1e-5) | {
        "count": torch.tensor(version),
        "scale": torch.full((3,), version / 7),
        "none": torch.ones(0),
    }
    return state | {"head": state["embed"]} | ({"added": torch.arange(9, dtype=torch.uint8)} if version > 2 else {})


def _publish(folder, publisher, follower, run, versions):
    for version in versions:
        state = _weights(run, version)
        assert publisher.publish(state, step=10 * version) == version
        publisher.wait(nodes=1, timeout=PATIENCE)
        follower.wait(version, PATIENCE)
        eventually(lambda: publisher.status()["mirror"]["version"] == publisher.version)
        if version in (1, 2, 3, VERSIONS):
            save_file({name: it.clone() for name, it in state.items()}, folder / f"version-{version}.safetensors")


def _watch(folder):
    """Another swarm's home, with the files that only `init` and `publish --watch` write."""
    (folder / "checkpoints").mkdir()
    shutil.copy(folder / "version-1.safetensors", folder / "checkpoints")
    _command(folder, "init", "--home", "watcher", "--address", f"127.0.0.1:{free_port()}")
    watching = "publish", "--home", "watcher", "--listen", LOOPBACK, "--watch", "checkpoints"
    with _command(folder, *watching, stays=True) as trainer:
        try:
            eventually((folder / "watcher/watched").exists)
        finally:
            trainer.terminate()
    record = folder / "watcher/watched"
    (done,) = msgpack.unpackb(record.read_bytes()).values()
    record.write_bytes(msgpack.packb({"file:///checkpoints/version-1.safetensors": done}))  # not this host's path


def _make_format_1(folder):
    run = Run(shapes={"embed": (40, 64), "layer.weight": (33, 17)})
    files = {"config.json": CONFIG}
    trainer = partial(
        p2psync.Publisher, folder / "trainer", LOOPBACK, files=files, mirror=folder / "mirror", keep_versions=KEPT
    )
    follow = partial(p2psync.Subscriber, folder / "trainer/invite", folder / "follower", LOOPBACK, keep_versions=4)
    with trainer() as publisher, follow() as follower:
        _publish(folder, publisher, follower, run, range(1, 4))
    # The rest is signed by a trainer key. The follower and the relay compact on the way.
    _command(folder, "key", "delegate", "--home", "trainer")
    relaying = "relay", "trainer/invite", "--home", "relay", "--listen", LOOPBACK, "--keep-versions", 4
    with trainer(codec="fast") as publisher, follow() as follower, _command(folder, *relaying, stays=True) as relay:
        try:
            eventually(lambda: [node["version"] for node in publisher.status()["nodes"]] == [3, 3])
            _publish(folder, publisher, follower, run, range(4, VERSIONS + 1))
            eventually(lambda: not any(node["lag"] for node in publisher.status()["nodes"]))
        finally:
            relay.terminate()
    _watch(folder)
    _command(folder, "diff", "version-2.safetensors", "version-3.safetensors", "-o", "2-to-3.patch")


def _state_of_format_2(version):
    run = Run(shapes={"first": (130, 128), "second": (130, 128)})
    return [run.step(1e-5) for _ in range(version)][-1]


def _stage_of_format_2(version):
    name = ("first", "second")[dist.get_rank()]
    return {name: _state_of_format_2(version)[name]}


def _make_format_2(folder):
    """A trainer with two owners, a partial worker and a mirror."""
    with (
        TemporaryDirectory() as meeting,
        closing(Job(Path(meeting), 4)) as job,
        closing(Trainer(job, folder / "trainer")) as trainer,
    ):
        job.run(each_makes_groups)
        trainer.start("ab", files={"config.json": CONFIG}, mirror=folder / "mirror")
        with p2psync.Subscriber(trainer.invite, folder / "partial", LOOPBACK, only="second") as worker:
            for version in (1, 2, 3):
                worker.wait(trainer.publish(_stage_of_format_2, version), PATIENCE)
                save_file(_state_of_format_2(version), folder / f"version-{version}.safetensors")
        eventually(lambda: trainer.status()["mirror"]["version"] == 3)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        {"1": _make_format_1, "2": _make_format_2}[sys.argv[1]](Path(scratch))
        shutil.copytree(scratch, FROZEN / sys.argv[1], ignore=shutil.ignore_patterns(*_OF_THAT_RUN_ALONE))
