"""`publish` and `rollback` in a home whose node already runs."""

import logging
import os
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

import p2psync
from p2psync.cli.handlers import publish
from p2psync.ipc.requests import GetOptions
from p2psync.options.node_settings import NodeOptions
from tests.support.processes import LOOPBACK, PATIENCE, free_port, read_until

pytestmark = pytest.mark.operations


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"w": torch.randn(8, 8), "gate.bias": torch.randn(8)}, tmp_path / "step.safetensors")
    return tmp_path / "step.safetensors"


def dtypes(reader, version):
    assert reader.wait(version, PATIENCE) == version
    return {name: tensor.dtype for name, tensor in reader.state_dict().items()}


def test_a_checkpoint_is_cast_as_the_running_node_casts_unless_it_is_told_otherwise(nodes, checkpoint):
    casting = "--dtype", "bfloat16", "--keep-dtype", "gate.*"
    read_until(nodes.start("publish", checkpoint, "--home", "trainer", "--listen", LOOPBACK, *casting), "Serving")
    reader = nodes.subscriber(nodes.folder / "trainer/invite")
    assert dtypes(reader, 1) == {"w": torch.bfloat16, "gate.bias": torch.float32}
    nodes.run("publish", checkpoint, "--home", "trainer")
    assert dtypes(reader, 2) == {"w": torch.bfloat16, "gate.bias": torch.float32}

    guest = nodes.publisher(dtype="float16", listen=None)
    assert dtypes(reader, guest.publish(checkpoint)) == {"w": torch.float16, "gate.bias": torch.float32}
    guest.dtype = None
    assert dtypes(reader, guest.publish({"w": torch.ones(2)})) == {"w": torch.float32}  # live tensors go as they are
    assert dtypes(reader, guest.publish(checkpoint))["w"] == torch.bfloat16
    guest.close()  # before the command that runs its node


def test_a_dtype_that_a_script_sets_later_holds_too(nodes, checkpoint):
    owner = nodes.publisher()
    owner.dtype = torch.bfloat16  # as the callback does
    guest = nodes.publisher(listen=None)
    assert set(dtypes(nodes.subscriber(owner.invite), guest.publish(checkpoint)).values()) == {torch.bfloat16}
    assert guest.dtype is None


def test_flags_that_the_node_lacks_are_refused_and_its_own_are_taken(nodes, checkpoint, caplog):
    owner = nodes.publisher(max_disk="1 GB", keep_versions=7)
    own = "--max-disk", "1GB", "--keep-versions", 7, "--log-level", "warning"
    nodes.run("publish", checkpoint, "--home", "trainer", *own)

    others = {"--mirror": "bucket", "--max-disk": "2GB", "--keep-versions": 8, "--max-upload": "1MB/s"}
    others |= {"--max-download": "1MB/s", "--metrics": 9400, "--name": "x", "--peer": "127.0.0.1:1", "--listen": "none"}
    words = [word for pair in others.items() for word in pair]
    for command in (["publish", checkpoint], ["rollback", 1]):
        refusal = nodes.fails(*command, "--home", "trainer", *words)
        assert all(flag in refusal for flag in others), refusal
    assert owner.status()["reserved"] == 1

    assert "--max-disk" in nodes.fails("publish", checkpoint, "--home", "trainer", "--max-disk", "none")
    assert "--listen" in nodes.fails("publish", checkpoint, "--home", "trainer", "--listen", "127.0.0.2:0")

    with caplog.at_level(logging.WARNING, "p2psync"):
        nodes.publisher(listen=None, max_disk="2 GB", keep_versions=7)
    assert any(message.endswith("started with: max_disk") for message in caplog.messages)


def test_a_node_that_does_not_know_this_releases_requests_is_named(nodes, monkeypatch):
    class GetLaterOptions(GetOptions, frozen=True, tag=True):
        """As unknown to this node as `GetOptions` is to one of 0.1.0."""

    owner = nodes.publisher()
    monkeypatch.setattr("p2psync.ipc.connection.GetOptions", GetLaterOptions)
    with pytest.raises(p2psync.NodeError, match="another release of p2psync: stop it"):
        nodes.subscriber(owner.invite, "trainer", listen=None)


def test_a_settings_file_that_the_node_departs_from_stops_no_submission(nodes, checkpoint):
    (nodes.folder / "peers.txt").write_text("127.0.0.1:1\n")
    (nodes.folder / "node.toml").write_text('home = "trainer"\nmax_disk = "1 GB"\npeers = "peers.txt"\n')
    own = "--listen", LOOPBACK, "--max-disk", "2GB"
    read_until(nodes.start("publish", checkpoint, "--config", "node.toml", *own), "Serving")
    (nodes.folder / "peers.txt").write_text("127.0.0.1:1\n127.0.0.1:2\n")
    out, err = nodes.run("rollback", 1, "--config", "node.toml")
    assert "Version 2 has the weights" in out
    assert "runs with another peers, max_disk" in err


def test_another_port_is_refused_as_a_flag_and_only_warned_of_from_elsewhere(nodes, checkpoint):
    owner = nodes.publisher()
    address = f"127.0.0.1:{free_port()}"
    (nodes.folder / "node.toml").write_text(f'home = "trainer"\nlisten = "{address}"\n')
    _, err = nodes.run("publish", checkpoint, "--config", "node.toml")
    assert "runs with another listen" in err
    out, err = nodes.run("rollback", 1, "--home", "trainer", env=os.environ | {"P2PSYNC_LISTEN": address})
    assert "Version 2 has the weights" in out and "runs with another listen" in err
    assert "another --listen" in nodes.fails("rollback", 1, "--home", "trainer", "--listen", address)
    assert owner.status()["reserved"] == 2


def test_a_node_that_announces_another_port_takes_its_own_listen(nodes, checkpoint):
    address = f"127.0.0.1:{free_port()}"
    nodes.publisher(listen=address, announce=f"127.0.0.1:{free_port()}")
    out, err = nodes.run("publish", checkpoint, "--home", "trainer", "--listen", address)
    assert "Published version 1" in out and "listen" not in err


def test_a_checkpoint_is_submitted_only_if_the_key_is_the_one_that_the_node_signs_with(nodes, checkpoint):
    nodes.run("init", "--home", "trainer", "--address", f"127.0.0.1:{free_port()}")
    nodes.run("key", "delegate", "--home", "trainer", "--out", "granted.key")
    owner = nodes.publisher(key=nodes.folder / "granted.key")
    (nodes.folder / "node.toml").write_text('home = "trainer"\nkey = "granted.key"\n')
    command = "publish", checkpoint, "--config", "node.toml"
    assert "Published version 1" in nodes.run(*command)[0]

    # The home's own key is a key of the swarm, but the node was not started with it.
    _, err = nodes.run(*command, status=1, env=os.environ | {"P2PSYNC_KEY": "trainer/root.key"})
    assert "signs with another key than trainer/root.key" in err
    assert "signs with another key" in nodes.fails(*command, "--key", "trainer/root.key")
    assert owner.status()["reserved"] == 1


def test_nothing_is_signed_if_the_node_stops_once_its_key_has_been_checked(nodes, checkpoint, monkeypatch):
    owner = nodes.publisher()
    home = nodes.folder / "trainer"
    monkeypatch.setattr(publish, "check_signing_key", lambda *_: owner.close())
    monkeypatch.setattr(publish, "exit_on_signals", lambda **_: None)
    monkeypatch.setattr(publish, "until_stopped", lambda **_: nullcontext())
    monkeypatch.setattr(logging.getLogger("p2psync"), "filters", [])
    form = publish.VersionForm()
    with pytest.raises(p2psync.NodeError, match="has just stopped"):
        publish.run_publish([str(checkpoint)], home, None, form, NodeOptions(), None, home / "k", False, ())
    assert nodes.publisher().status()["reserved"] == 0
