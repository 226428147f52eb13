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
from p2psync.integrations.sglang.gate_setup import GateOrder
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
        self._routes = client
        self._shared_lease = shared_lease
        self._workers = workers
        self._roundable = roundable
        self._is_update_open = False
        self._is_whole = True  # False from the start of a write until one has ended well
        self._has_written = False
        self.rounded: list[str] = []  # those of `roundable` that it does

    def write(self, lease: Lease) -> None:
        """If it fails, SGLang stays paused."""
        if self._is_whole:
            self._pause_and_flush()
        self._is_whole = False
        if not self._is_update_open:  # it stays open after a failure, and SGLang refuses a second
            self._routes.control(routes.BEGIN)
            self._is_update_open = True
        with self._shared_lease.offering(lease, dict(self._roundable)) as loan:
            self._routes.control(routes.load_call(self._workers, position_name(lease.position)))
        self.rounded = sorted({name for names in loan.results(self._workers, list[str]) for name in names})
        self._routes.control(routes.END)
        self._is_update_open = False
        self._is_whole = True
        self._has_written = True
        self._routes.control(routes.RESUME)

    def prove(self, proof: Proof, probe: list[int], session: Session) -> None:
        """With the gate closed. After a `ProofError` the weights are unknown, but the model has taken every tensor."""
        try:
            proof.run(self.write, partial(self._measure, probe))
        except ProofError:
            if not self._has_written:
                with session.lease() as lease:
                    self.write(lease)  # for the loader's checks, which SGLang's own load does not make
            raise

    def _measure(self, probe: list[int]) -> list[float]:
        try:
            scored = self._routes.ask(routes.probe_call(probe), routes.Scored).meta_info.input_token_logprobs
        except UsageError as error:  # as from an embedding model
            raise NoProofError(str(error)) from error
        logprobs = [math.nan if logprob is None else logprob for logprob, _, _ in scored[1:]]  # JSON has no NaN
        if all(map(math.isnan, logprobs)):
            raise EngineError("SGLang's logprobs on this version are not numbers")
        return logprobs

    def _pause_and_flush(self) -> None:
        """Before the write, since nothing enters the cache during a pause, and a refusal can then still be mended.

        SGLang refuses while a grammar compiles or a cache copy is under way, and those end only while it runs. So it
        runs on with its old weights for a moment, while new requests wait at the gate.
        """
        give_up_at = time.monotonic() + _FLUSH_SECONDS
        backoff = Backoff(_FIRST_RUN_SECONDS, _LONGEST_RUN_SECONDS)
        is_holding = False
        self._routes.control(routes.PAUSE)
        while not self._routes.flush():
            if time.monotonic() > give_up_at:
                raise EngineError(f"SGLang has refused to flush its cache for {_FLUSH_SECONDS:.0f} s")
            self._routes.tell_gate(GateOrder.HOLD)
            is_holding = True
            self._routes.control(routes.RESUME)
            time.sleep(backoff.fail())
            self._routes.control(routes.PAUSE)
        if is_holding:
            self._routes.tell_gate(GateOrder.RELEASE)  # the pause holds them from here on
