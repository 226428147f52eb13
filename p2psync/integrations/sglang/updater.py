"""The calls that give a running SGLang other weights."""

import math
import time
from collections.abc import Mapping
from functools import partial

from p2psync.client.local.session import Session
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.proof import NoProofError, Proof, ProofError
from p2psync.integrations.serving.shared_lease import SharedLease
from p2psync.integrations.sglang import routes
from p2psync.integrations.sglang.gate_setup import GateCommand
from p2psync.ipc.lease import Lease
from p2psync.store.home.home import position_name
from p2psync.throttling import Backoff

_FLUSH_SECONDS = 120.0
_FIRST_RUN_SECONDS = 0.05
_LONGEST_RUN_SECONDS = 2.0


class SglangUpdater:
    """Writes whole versions to all of one SGLang's workers. `SglangEngine` calls it, and opens the gate afterwards."""

    def __init__(
        self, client: routes.SglangClient, shared_lease: SharedLease, workers: int, roundable: Mapping[str, str]
    ) -> None:
        """`roundable` names the tensors that SGLang may hold in a narrower dtype."""
        self._client = client
        self._shared_lease = shared_lease
        self._workers = workers
        self._roundable = roundable
        self._is_update_open = False
        self._has_whole_version = True  # False from the start of a write until one has ended well
        self._has_written = False
        self.rounded: list[str] = []  # the tensors that SGLang does hold rounded

    def write(self, lease: Lease) -> None:
        """Pauses SGLang, writes the lease's version, and resumes it. If that fails, SGLang stays paused."""
        if self._has_whole_version:
            self._pause_and_flush()
        self._has_whole_version = False
        if not self._is_update_open:  # it stays open after a failure, and SGLang refuses a second
            self._client.control(routes.BEGIN)
            self._is_update_open = True
        with self._shared_lease.offering(lease, dict(self._roundable)) as loan:
            self._client.control(routes.load_call(self._workers, position_name(lease.position)))
        self.rounded = sorted({name for names in loan.results(self._workers, list[str]) for name in names})
        self._client.control(routes.END)
        self._is_update_open = False
        self._has_whole_version = True
        self._has_written = True
        self._client.control(routes.RESUME)

    def prove(self, proof: Proof, probe: list[int], session: Session) -> None:
        """Runs the proof, for which the gate must be closed.

        After a `ProofError` the weights are unknown, but the model has taken every tensor.
        """
        try:
            proof.run(self.write, partial(self._measure, probe))
        except ProofError:
            if not self._has_written:
                with session.lease() as lease:
                    self.write(lease)  # for the loader's checks, which SGLang's own load does not make
            raise

    def _measure(self, probe: list[int]) -> list[float]:
        try:
            scored = self._client.ask(routes.probe_call(probe), routes.ProbeReply).meta_info.input_token_logprobs
        except UsageError as error:  # as from an embedding model
            raise NoProofError(str(error)) from error
        logprobs = [math.nan if logprob is None else logprob for logprob, _, _ in scored[1:]]  # JSON has no NaN
        if all(map(math.isnan, logprobs)):
            raise EngineError("SGLang's logprobs on this version are not numbers")
        return logprobs

    def _pause_and_flush(self) -> None:
        """Pauses SGLang and flushes its cache.

        This comes before the write, since nothing enters the cache during a pause, and a refusal can still be mended.
        SGLang refuses while a grammar compiles or a cache copy is under way, and those end only while it runs. So it
        runs on with its old weights for a moment, while new requests wait at the gate.
        """
        give_up_at = time.monotonic() + _FLUSH_SECONDS
        backoff = Backoff(_FIRST_RUN_SECONDS, _LONGEST_RUN_SECONDS)
        is_holding = False
        self._client.control(routes.PAUSE)
        while not self._client.flush():
            if time.monotonic() > give_up_at:
                raise EngineError(f"SGLang has refused to flush its cache for {_FLUSH_SECONDS:.0f} s")
            self._client.tell_gate(GateCommand.HOLD)
            is_holding = True
            self._client.control(routes.RESUME)
            time.sleep(backoff.fail())
            self._client.control(routes.PAUSE)
        if is_holding:
            self._client.tell_gate(GateCommand.RELEASE)  # the pause holds them from here on
