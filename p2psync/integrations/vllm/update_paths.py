"""The ways in which a running vLLM is given another version, and choosing the cheapest that passes the proof."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial

from p2psync.errors import EngineError
from p2psync.integrations.serving.proof import Proof, probe_tokens
from p2psync.integrations.vllm import messages
from p2psync.integrations.vllm.process import VllmProcess
from p2psync.ipc.lease import Lease


class UpdatePath(Enum):
    """How a running vLLM gets each later version."""

    SPARSE = "sparse, in place"
    DENSE = "dense"
    ADAPTER = "whole adapters"
    RESTART = "restarts of vLLM"  # it serves only what it has loaded by itself


def write(process: VllmProcess, path: UpdatePath, names: dict[str, str], lease: Lease) -> None:
    """Writes the lease's version by that path, for the proof and for updates alike. vLLM is left paused."""
    if path is UpdatePath.ADAPTER:
        process.load_adapter(lease)
    else:
        process.write(lease, names, "sparse" if path is UpdatePath.SPARSE else "dense")


def prove_a_path(
    process: VllmProcess,
    settings: messages.VllmSettings,
    proof: Proof,
    names: dict[str, str] | None,
    say: Callable[[str], None],
) -> UpdatePath:
    """Returns the cheapest path that passes the proof, or raises.

    vLLM must hold what it has loaded by itself. `names` is None for an adapter.
    """
    probe = messages.Probe(probe_tokens(settings.vocabulary, settings.context))
    measure = partial(process.call, probe, list[float])
    version = proof.begin(measure)
    if names is None:
        proof.run(partial(write, process, UpdatePath.ADAPTER, {}), measure)
        say("Updates are whole adapters")
        return UpdatePath.ADAPTER
    try:
        results = process.lend(version, names, "place")
        why_dense = next((result.why_dense for result in results if result.why_dense), None)
        if why_dense is None:
            write_in_place = partial(write, process, UpdatePath.SPARSE, names)
            proof.run(write_in_place, measure)
            # A reload, and a version whose changes are not known, copy whole tensors to the same places.
            proof.run(lambda lease: write_in_place(replace(lease, changes=None)), measure)
            say("Updates are sparse, in place")
            return UpdatePath.SPARSE
    except EngineError as error:
        why_dense = f"sparse ones failed their proof: {error}"
    proof.run(partial(write, process, UpdatePath.DENSE, names), measure)
    say(f"Updates are dense, because {why_dense}")
    return UpdatePath.DENSE
