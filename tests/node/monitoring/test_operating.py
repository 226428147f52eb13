"""Real nodes, watched and stopped as an operator would."""

import errno
import http.client
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import psutil
import pytest
import trio
from safetensors.torch import save_file

from p2psync.ipc.connection import ask_status, status_if_running
from p2psync.node.monitoring.metrics_server import MAX_CLIENTS, MetricsServer
from p2psync.protocol import messages
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from tests.faults.test_wire import joined
from tests.node.monitoring.support import samples_of
from tests.support.crowd import crowd
from tests.support.manual import blocks
from tests.support.models import save_tiny
from tests.support.processes import LOOPBACK, PATIENCE, Nodes, eventually, free_port, is_gone, read_until
from tests.support.weights import Run

pytestmark = pytest.mark.operations

SHAPES = {"w": (300, 301)}


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH: make test-operations fetches it")


def get(url, path, method="GET"):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
    try:
        connection.request(method, path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


def next_entry(stream, event):
    for line in stream:
        entry = json.loads(line)
        assert list(entry)[:4] == ["time", "level", "event", "message"]
        if entry["event"] == event:
            return entry
    raise AssertionError(f"the command ended without a line for {event!r}")


def row_of(publisher, name):
    return next((node for node in publisher.status()["nodes"] if node["name"] == name), {})


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    """A trainer, and a `join` that logs JSON. Both serve metrics."""
    nodes = Nodes(tmp_path_factory.mktemp("operating"))
    run = Run(shapes=SHAPES)
    try:
        publisher = nodes.publisher(metrics="0")
        flags = ["--listen", "none", "--metrics", "0", "--name", "gpu-é", "--log-format", "json", "--out", "out"]
        worker = nodes.start("join", "trainer/invite", "--home", "worker", *flags)
        url = next_entry(worker.stdout, "metrics")["url"].removesuffix("/metrics")
        eventually(lambda: row_of(publisher, "gpu-é"))
        before = get(url, "/healthz"), get(url, "/readyz")

        def step():
            version = publisher.publish(run.step())
            eventually(lambda: row_of(publisher, "gpu-é")["version"] == version)
            return version

        step()
        assert next_entry(worker.stdout, "verified")["version"] == 1
        yield SimpleNamespace(nodes=nodes, publisher=publisher, worker=worker, url=url, before=before, step=step)
    finally:
        nodes.close()


def test_a_node_is_live_at_once_and_ready_with_its_first_version(swarm):
    assert swarm.before[0] == (200, "live\n")
    assert swarm.before[1][0] == 503 and "holds no version" in swarm.before[1][1]
    assert get(swarm.url, "/readyz")[0] == 200
    assert get(swarm.url, "/readyz?verbose", "HEAD") == (200, "")
    assert (get(swarm.url, "/")[0], get(swarm.url, "/metrics", "POST")[0]) == (404, 501)


def test_a_healthy_node_says_one_line_a_version_and_its_log_stands_still(swarm):
    logs = [swarm.nodes.folder / name / "node.log" for name in ("trainer", "worker")]
    before = [log.read_text() for log in logs]
    for _ in range(3):
        version = swarm.step()
        entry = next_entry(swarm.worker.stdout, "verified")
        while entry["version"] < version:  # of another test
            entry = json.loads(swarm.worker.stdout.readline())
        assert (entry["event"], entry["version"], entry["level"]) == ("verified", version, "info")
    flags = ["--home", "visitor", "--listen", "none", "--until", version, "--log-level", "warning"]
    assert swarm.nodes.run("join", "trainer/invite", *flags) == ("", "")
    assert (swarm.nodes.folder / "visitor" / "node.log").read_text() == ""
    assert [log.read_text() for log in logs] == before
    assert json.loads(before[1].splitlines()[0])["event"] == "started"

    patch = swarm.publisher.status()["patches"][-1]
    assert (patch["version"], patch["values"], patch["spread"]["reached"]) == (version, 300 * 301, 1)
    assert 0 < patch["spread"]["half_s"] == patch["spread"]["all_s"]
    assert eventually(lambda: row_of(swarm.publisher, "gpu-é")["down_bytes_per_s"]) > 0


def test_a_write_that_fails_reaches_the_output_the_metrics_and_the_trainer(swarm):
    node = psutil.Process(worker_pid(swarm))
    limits = node.rlimit(resource.RLIMIT_FSIZE)
    node.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))  # so node.log cannot be written either
    try:
        version = swarm.publisher.publish(Run(seed=5, shapes=SHAPES).state())
        problem = next_entry(swarm.worker.stderr, "problem")
        assert (problem["level"], problem["reason"]) == ("warning", "error")
        assert os.strerror(errno.EFBIG) in problem["message"]
        assert samples_of(get(swarm.url, "/metrics")[1])["p2psync_held_up", "error"] == 1
        eventually(lambda: row_of(swarm.publisher, "gpu-é")["reason"] == "error")
        assert row_of(swarm.publisher, "gpu-é")["lag"] == 1
    finally:
        node.rlimit(resource.RLIMIT_FSIZE, limits)
    eventually(lambda: row_of(swarm.publisher, "gpu-é")["version"] == version)
    next_entry(swarm.worker.stdout, "recovered")


def test_a_reader_that_keeps_its_lease_shows_at_the_trainer(swarm):
    with swarm.nodes.subscriber(swarm.publisher.invite) as reader, reader._session.lease():
        version = swarm.publisher.publish(Run(seed=6, shapes=SHAPES).state())
        eventually(lambda: row_of(swarm.publisher, "gpu-é")["reason"] == "lease")
    eventually(lambda: row_of(swarm.publisher, "gpu-é")["version"] == version)


def test_a_taken_port_ends_the_command_with_one_line_of_json(swarm):
    port = swarm.url.rpartition(":")[2]
    flags = ["--home", "second", "--listen", "none", "--metrics", port, "--log-format", "json"]
    entry = json.loads(swarm.nodes.fails("join", "trainer/invite", *flags))
    assert (entry["level"], entry["event"], entry["kind"]) == ("error", "failed", "NetworkError")
    assert "metrics" in entry["message"] and f"port {port} is in use" in entry["message"]


def test_idle_and_junk_clients_keep_nobody_out_and_hold_few_descriptors(swarm):
    address = ("127.0.0.1", int(swarm.url.rpartition(":")[2]))
    pid = worker_pid(swarm)
    before = psutil.Process(pid).num_fds()
    with ExitStack() as stack:
        for number in range(4 * MAX_CLIENTS):
            client = stack.enter_context(socket.create_connection(address, PATIENCE))
            client.sendall([b"", b"GET /met", b"\xff\x00" * 50, b"GET / HTTP/1.1\r\nX: " + b"x" * 20_000][number % 4])
        assert get(swarm.url, "/healthz") == (200, "live\n")
        assert psutil.Process(pid).num_fds() < before + MAX_CLIENTS + 10
        version = swarm.step()
    with socket.create_connection(address, PATIENCE) as client:
        client.sendall(b"junk\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 400")
    assert samples_of(get(swarm.url, "/metrics")[1])["p2psync_held_version",] == version


def worker_pid(swarm):
    return ask_status(Home(swarm.nodes.folder / "worker")).pid


def test_health_tells_a_node_that_starts_from_one_that_hangs(monkeypatch):
    monkeypatch.setattr("p2psync.node.monitoring.metrics_server._LOOP_SECONDS", 0.2)
    server = MetricsServer("127.0.0.1:0")
    assert [get(server.url, path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200, 503, 503]

    async def hang():
        server.attach(lambda: None)
        answers = [get(server.url, "/healthz") for _ in range(2)]  # which block this loop
        await trio.sleep(0.1)
        return answers

    assert all(code == 503 and "has not answered" in body for code, body in trio.run(hang))


def test_promtool_accepts_the_metrics_and_the_manuals_rules(swarm, tmp_path):
    swarm.step()
    for url in (swarm.url, swarm.publisher.status()["metrics"]):
        text = get(url, "/metrics")[1]
        assert "p2psync_patch_bytes" in text
        subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    (tmp_path / "rules.yml").write_text(blocks("docs/monitoring.md", "yaml")[0])
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)


def test_prometheus_scrapes_both_nodes_and_evaluates_the_rules(swarm, tmp_path):
    version = swarm.step()
    address = f"127.0.0.1:{free_port()}"
    targets = [url.removeprefix("http://") for url in (swarm.url, swarm.publisher.status()["metrics"])]
    (tmp_path / "rules.yml").write_text(blocks("docs/monitoring.md", "yaml")[0])
    settings = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "p2psync", "static_configs": [{"targets": targets}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def ask(path):
        with suppress(ConnectionError):
            code, body = get(address, f"/api/v1/{path}")
            return json.loads(body)["data"] if code == 200 else None

    def values(query):
        return [float(it["value"][1]) for it in (ask(f"query?query={quote(query)}") or {"result": []})["result"]]

    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as server:
        try:
            eventually(lambda: values("p2psync_held_version") == [version] * 2)
            eventually(lambda: values('ALERTS{alertname="P2psyncNoNewVersion",alertstate="pending"}') == [1])
            eventually(lambda: {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"})
        finally:
            server.terminate()


def test_a_real_trainer_lists_a_thousand_nodes(nodes):
    publisher = nodes.publisher()
    run = Run(shapes=SHAPES)
    for _ in range(4):
        publisher.wait(publisher.publish(run.step()), nodes=0)
    invite = Invite.decode(publisher.invite)

    async def report():
        async with joined(publisher, invite, PATIENCE) as visitor:
            await visitor.send(messages.Reports(crowd(invite.swarm, head=4)))
            await trio.to_thread.run_sync(lambda: publisher.wait(1, nodes=1000, timeout=PATIENCE))

    trio.run(report)
    page = nodes.run("status", "--home", "trainer")[0].splitlines()
    assert len(page) == 50 and any("disk full" in line for line in page)
    assert nodes.run("status", "--home", "trainer", "--all")[0].count("gpu-worker-") == 1000


def test_watch_outlives_a_restart_of_the_node_and_stops_cleanly(nodes):
    publisher = nodes.publisher()
    watcher = nodes.start("status", "--home", "trainer", "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["pid"] == publisher.status()["pid"]
    publisher.close()
    assert "p2psync doctor --home" in watcher.stderr.readline()
    read_until(watcher, f'"pid":{nodes.publisher().status()["pid"]},')
    watcher.terminate()
    assert (watcher.communicate(timeout=PATIENCE)[1], watcher.returncode) == ("", 0)


def processes_in(folder):
    return [it.pid for it in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(it.info["cmdline"] or [])]


def handles_sigterm(process):
    """Before that, Python itself is still starting."""
    caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def test_under_serve_ready_means_that_the_engine_serves(nodes):
    publisher = nodes.publisher()
    save_tiny(nodes.folder / "model")
    flags = ["--home", "worker", "--listen", "none", "--http", "none", "--metrics", "0", "--log-format", "json"]
    server = nodes.start("serve", "trainer/invite", *flags)
    url = next_entry(server.stdout, "metrics")["url"].removesuffix("/metrics")
    server.send_signal(signal.SIGSTOP)  # its node goes on, and its engine cannot
    try:
        publisher.wait(publisher.publish(nodes.folder / "model"), nodes=1, timeout=PATIENCE)
        status = ask_status(Home(nodes.folder / "worker"))
        assert status.reason == "engine_starting"
        assert get(url, "/readyz") == (503, "not ready: the node holds version 1, and its engine serves none yet\n")
    finally:
        server.send_signal(signal.SIGCONT)
    assert next_entry(server.stdout, "serving")["version"] == 1
    assert get(url, "/readyz")[0] == 200
    server.terminate()
    assert (server.communicate(timeout=PATIENCE), server.returncode) == (("", ""), 0)
    assert is_gone(status.pid)


COMMANDS = {
    "publish": ["publish", "model.safetensors", "--listen", LOOPBACK],
    "join": ["join", "trainer/invite", "--listen", "none"],
    "relay": ["relay", "trainer/invite", "--listen", LOOPBACK],
    "serve": ["serve", "trainer/invite", "--listen", "none", "--http", "none"],
    "until": ["join", "trainer/invite", "--listen", "none", "--until", "1000"],
}


@pytest.mark.parametrize(
    ("command", "moment"),
    [
        *((command, "first") for command in COMMANDS),
        *((command, moment) for command in ("publish", "join", "relay") for moment in ("starting", "running")),
        ("serve", "importing"),
        ("until", "starting"),
    ],
)
def test_sigterm_is_success_at_any_moment_and_leaves_nothing_running(swarm, command, moment):
    """But not before the version that `--until` waits for, which a script would then use."""
    nodes = swarm.nodes
    home = swarm.nodes.folder / f"{command}-{moment}"
    save_file(Run(shapes=SHAPES).state(), nodes.folder / "model.safetensors")
    process = nodes.start(*COMMANDS[command], "--home", home)
    moments = {
        "first": lambda: handles_sigterm(process),
        "importing": lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text(),
        "starting": psutil.Process(process.pid).children,
        "running": lambda: status_if_running(Home(home)),
    }
    eventually(moments[moment])
    children = psutil.Process(process.pid).children()
    process.terminate()
    for child in children if command != "join" else []:  # as systemd does
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == (143 if command == "until" else 0) and "Traceback" not in errors, errors
    eventually(lambda: not processes_in(home))


@pytest.mark.parametrize(("words", "status"), [(["status", "--watch"], 0), (["publish", "model.safetensors"], 143)])
def test_sigterm_early_in_a_command_that_uses_a_running_node(swarm, words, status):
    process = swarm.nodes.start(*words, "--home", "trainer")
    eventually(lambda: handles_sigterm(process))
    process.terminate()
    assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), status)
