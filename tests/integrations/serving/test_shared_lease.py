"""Lending one lease to an engine's workers. The vLLM and SGLang tests run it with their own workers' code."""

import logging
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from p2psync.codec.table import Entry, Table
from p2psync.errors import EngineError
from p2psync.integrations.serving import shared_lease
from p2psync.integrations.serving.shared_lease import NoOfferError, SharedLease, run_offered_task
from p2psync.ipc.lease import Checksums
from p2psync.protocol.records import Position
from p2psync.store.home.home import Home
from p2psync.system.files import RawFile

LOGGER = logging.getLogger("worker")


@contextmanager
def sharing(folder, monkeypatch, engine_name):
    """A shared lease that workers in this process, and in its children, can find."""
    with closing(SharedLease(Home(folder), engine_name)) as shared:
        for name, value in shared.environment.items():
            monkeypatch.setenv(name, value)
        yield shared


def lease_of_ones(folder):
    """Version 7, which has one tensor `w` of four ones."""
    table = Table([Entry("w", "F32", (4,))])
    (folder / "memory").write_bytes(torch.ones(4).numpy().tobytes().ljust(table.padded_size))
    weights = SimpleNamespace(table=table, file=RawFile.open(folder / "memory"))
    checksums = Checksums.decode(table, bytes([255] * 8))
    return SimpleNamespace(weights=weights, position=Position(0, 0, 7), checksums=checksums, changes=None)


@pytest.fixture
def shared(tmp_path, monkeypatch):
    with sharing(tmp_path, monkeypatch, "Engine") as shared:
        yield shared


def read_as_a_worker():
    def read(version, name):
        entry = version.weights.table.tensors[name]
        return version.weights.read_whole(entry).view("f4").tolist(), version.checksums[entry]

    run_offered_task(read, str, LOGGER)


def test_the_weights_are_lent_only_for_the_secret_and_during_the_offer(shared, tmp_path, monkeypatch):
    with shared.offering(lease_of_ones(tmp_path), "w") as loan:
        with monkeypatch.context() as patch:
            patch.setenv(shared_lease.SECRET_VARIABLE, "wrong")
            with pytest.raises(NoOfferError):
                read_as_a_worker()
        assert not loan.outcomes
        read_as_a_worker()
    assert loan.results(1, tuple[list[float], int]) == [([1, 1, 1, 1], 2**64 - 1)]
    with pytest.raises(NoOfferError):
        read_as_a_worker()


def test_a_worker_that_comes_twice_does_not_stand_for_another(shared, tmp_path):
    with shared.offering(lease_of_ones(tmp_path), "w") as loan:
        read_as_a_worker()
        read_as_a_worker()
    assert len(loan.results(1, object)) == 1
    with pytest.raises(EngineError, match="1 of Engine's 2 workers took version 7"):
        loan.results(2, object)


def test_a_failed_task_is_raised_in_serve_and_not_in_the_worker(shared, tmp_path):
    with shared.offering(lease_of_ones(tmp_path), "absent") as loan:
        read_as_a_worker()
    with pytest.raises(EngineError, match=r"Engine cannot take version 7: KeyError\('absent'\)"):
        loan.results(1, object)


def test_nothing_is_on_offer_after_the_close_or_outside_serve(shared, monkeypatch):
    shared.close()
    assert not Path(shared.environment[shared_lease.SOCKET_VARIABLE]).exists()
    with pytest.raises(NoOfferError):
        read_as_a_worker()
    monkeypatch.delenv(shared_lease.SOCKET_VARIABLE)
    with pytest.raises(NoOfferError):
        read_as_a_worker()
