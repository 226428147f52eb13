"""One real vLLM as a pipeline over two hosts, both on loopback, with a `serve` and a node on each."""

import os
import signal

from p2psync.ipc.connection import status_if_running
from p2psync.store.home.home import Home
from tests.integrations.vllm import test_live
from tests.integrations.vllm.test_live import START_SECONDS, Served, documented_command, fresh_answers
from tests.support.processes import free_port

pytestmark = test_live.pytestmark
checkpoints = test_live.checkpoints


def test_a_pipeline_on_two_hosts_switches_together(nodes, checkpoints):
    fresh = fresh_answers(nodes.folder, checkpoints[1:4])
    flags = "--nnodes", 2, "-pp", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    served = Served(nodes, checkpoints[0], documented_command(), *flags, is_plain=True)
    second = served.start_host("second", nodes.folder / "second.log", "--node-rank", 1, "--headless")
    served.wait_until_listening()
    assert "Updates are sparse, in place" in served.said()
    served.publisher.wait(served.publish(checkpoints[1]), 2, START_SECONDS, serving=True)
    assert served.answer() == fresh[0]
    for home, own in (("worker", "0"), ("second", "1")):
        with nodes.subscriber(served.publisher.invite, home) as subscriber:
            assert {name.split(".")[2] for name in subscriber.state_dict() if ".layers." in name} == {own}

    # While one host's node cannot get a version, neither host takes it.
    node = status_if_running(Home(nodes.folder / "second")).pid
    os.kill(node, signal.SIGSTOP)
    try:
        served.publisher.wait(served.publisher.publish(checkpoints[2]), 1, START_SECONDS)
        assert served.answer() == fresh[0]
    finally:
        os.kill(node, signal.SIGCONT)
    served.publisher.wait(nodes=2, timeout=START_SECONDS, serving=True)
    assert served.answer() == fresh[1]

    served.fail(times=1)  # in layer 1, and so on the second host alone
    served.publish(checkpoints[3])
    assert "on host 1, vLLM cannot take version 4" in " ".join(served.said().split())
    assert served.answer() == fresh[2]

    second.terminate()
    served.wait_for(lambda: served.said().count("other hosts") > 1)
    assert not served.is_listening()
