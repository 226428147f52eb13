"""Which layers each host of a pipeline holds, and who may join it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError

import pytest

import p2psync
from p2psync.codec.shares import Share, select
from p2psync.codec.table import Entry, Table
from p2psync.integrations.serving.engine import ShareNeeded
from p2psync.integrations.vllm.command import VllmCommand
from p2psync.integrations.vllm.hosts.layout import HostLayout
from p2psync.integrations.vllm.hosts.link import HostLink
from p2psync.protocol.invite import Invite
from tests.support.processes import PATIENCE

LAYERS = 26
OTHERS = ["model.embed_tokens.weight", "vision_model.model.layers.3.weight", f"model.layers.{LAYERS}.mtp.weight"]


def layout_of(flags):
    return HostLayout(VllmCommand(flags.split()))


@pytest.fixture(scope="module")
def session(module_nodes):
    import torch

    publisher = module_nodes.publisher(files={"config.json": b'{"text_config": {"num_hidden_layers": %d}}' % LAYERS})
    publisher.wait(publisher.publish({"w": torch.ones(1)}), nodes=0, timeout=PATIENCE)
    return publisher._publisher.session


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("vllm serve --nnodes 2 -pp 2", range(13)),
        ("vllm serve -n=4 -r 1 --headless -pp 4", range(6, 13)),
        ("vllm serve --nnodes 4 --node-rank 3 --pipeline-parallel-size 2 -tp 2", range(13, 26)),
        ("vllm serve --nnodes 2 --node-rank 1 -pp 4", range(13, 26)),
        ("vllm serve --nnodes 4 --node-rank 2 -pp 2 -dp 2", range(13)),
        ("env VLLM_PP_LAYER_PARTITION=20,6 vllm serve --nnodes 2 --node-rank 1 -pp 2", range(20, 26)),
    ],
)
def test_a_host_holds_its_own_layers_and_all_that_is_no_layer(session, flags, layers):
    with session.lease() as lease, pytest.raises(ShareNeeded) as needed:
        layout_of(flags).check_share(session, lease)
    names = [*OTHERS, *(f"model.layers.{layer}.weight" for layer in range(LAYERS))]
    table = Table([Entry(name, "U8", (1,)) for name in names])
    held = select(table, Share(needed.value.only)).view_of(table).names()
    assert set(held) == {*OTHERS, *(f"model.layers.{layer}.weight" for layer in layers)}


@pytest.mark.parametrize("flags", ["-pp 2", "--nnodes 2 -tp 2", "--nnodes 2 --node-rank 1 -pp 2 -dp 2"])
def test_a_host_that_runs_every_stage_holds_everything(session, flags):
    layout = layout_of(f"vllm serve {flags}")
    with session.lease() as lease:
        layout.check_share(session, lease)
    assert layout.first_share(session.home) is None


@pytest.mark.parametrize("flags", ["--node-rank 1", "--nnodes two", "--nnodes 0", "--nnodes 2 --headless"])
def test_flags_that_name_no_host_are_refused(flags):
    with pytest.raises(p2psync.UsageError, match=r"--nnodes|--headless"):
        layout_of(f"vllm serve {flags}")


def test_a_host_with_another_invite_is_turned_away():
    ours, theirs = (Invite(bytes(32), bytes([number]) * 32, 0, ()).encode() for number in (1, 2))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        dialling = pool.submit(HostLink, socket.create_connection(listener.getsockname()), theirs, False)
        with pytest.raises(AuthenticationError):
            HostLink(listener.accept()[0], ours, True)
        with pytest.raises(AuthenticationError):
            dialling.result(PATIENCE)
