"""An engine's processes end with `serve`, and `serve` learns when they end first."""

import os
import select
import signal
import subprocess
import sys

import pytest

from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.engine_process import EngineProcess, with_model

pytestmark = pytest.mark.integrations

PATIENCE = 60
# The worker keeps the pipe open, so its end of file shows that the engine and the worker are both gone.
WITH_WORKER = 'exec > "$0"; (trap "" TERM; echo $PPID; exec sleep 300) & {then}'


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return str(tmp_path / "pipe")


def is_closed(reader):
    return bool(select.select([reader], [], [], PATIENCE)[0]) and reader.read() == ""


def test_stopping_ends_a_worker_that_ignores_it(pipe):
    child = EngineProcess("Engine", ["sh", "-c", WITH_WORKER.format(then="wait"), pipe], {})
    with open(pipe) as reader:
        reader.readline()
        child.check()
        child.stop()
        assert is_closed(reader)
    child.stop()
    with pytest.raises(EngineError, match="Engine was stopped"):
        child.check()


def test_the_engine_ends_when_its_starter_is_killed(pipe):
    program = (
        "import sys, time; from p2psync.integrations.serving.engine_process import EngineProcess;"
        "child = EngineProcess('Engine', sys.argv[1:], {}); time.sleep(300)"
    )
    command = [sys.executable, "-c", program, "sh", "-c", WITH_WORKER.format(then="wait"), pipe]
    with subprocess.Popen(command) as starter, open(pipe) as reader:
        reader.readline()
        starter.kill()
        assert is_closed(reader)


def test_the_engine_ends_when_its_watchdog_is_killed(pipe):
    child = EngineProcess("Engine", ["sh", "-c", WITH_WORKER.format(then="wait"), pipe], {})
    with open(pipe) as reader:
        os.kill(int(reader.readline()), signal.SIGKILL)
        with pytest.raises(EngineError, match="Engine was killed"):
            child.check(PATIENCE)
        child.stop()
        assert is_closed(reader)


@pytest.mark.parametrize(("then", "message"), [("exit 3", "has exited with status 3"), ("kill -9 $$", "signal 9")])
def test_an_engine_that_ends_is_an_error_and_takes_its_workers_along(pipe, then, message):
    child = EngineProcess("Engine", ["sh", "-c", WITH_WORKER.format(then=f"sleep 0.2; {then}"), pipe], {})
    with open(pipe) as reader:
        with pytest.raises(EngineError, match=message):
            child.check(PATIENCE)
        reader.read()
        assert is_closed(reader)
    child.stop()


def test_the_engine_gets_its_environment_and_not_the_invite(pipe, monkeypatch):
    monkeypatch.setenv("P2PSYNC_INVITE", "secret")
    command = with_model(["sh", "-c", 'echo "$1 $ADDED $P2PSYNC_INVITE" > "$0"', pipe, "--model={model}"], "$(a) b")
    child = EngineProcess("Engine", command, {"ADDED": "added"})
    with open(pipe) as reader:
        assert reader.read() == "--model=$(a) b added \n"
    child.stop()


def test_a_missing_program_is_named():
    with pytest.raises(UsageError, match="no program 'no-such-engine'"):
        EngineProcess("Engine", ["no-such-engine"], {})
