"""How long vLLM holds requests up for an update, beside a reload of all weights. Run it in vLLM's environment."""

import argparse
import os
import socket
import statistics
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from p2psync import Publisher, Subscriber
from p2psync.client.local.start_worker import join
from p2psync.client.rollouts.asker import Asker
from p2psync.integrations.serving.engine import ServeContext
from p2psync.integrations.vllm.engine import VllmEngine
from p2psync.options.node_settings import NodeOptions
from p2psync.protocol.rollouts import Prompt, Request, Rollout, Sampling
from simulations.bench.measuring import describe_machine, milliseconds, print_table
from simulations.bench.vllm_on_cpu import CPU_ENVIRONMENT

_LOOPBACK = "127.0.0.1:0"
_PROBE = Request([Prompt(0, text="The capital of France is")], Sampling(max_tokens=2, temperature=0))
_FLAGS = "--enforce-eager --max-model-len=1024 --max-num-seqs=4 --kv-cache-memory-bytes=268435456 --host=127.0.0.1"


def pauses(model: str, share: float, rounds: int, flags: list[str]) -> tuple[list[float], list[float]]:
    """Updates and reloads take turns in one engine, and each pair must give the same logprobs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", "{model}", f"--port={port}"]
    updates = []
    reloads = []
    answers = list[list[Rollout]]()
    with (
        TemporaryDirectory() as folder,
        Publisher(Path(folder, "trainer"), _LOOPBACK, linger=0) as publisher,
        closing(join(publisher.invite, Path(folder, "worker"), NodeOptions([]))) as session,
        Subscriber(publisher.invite, Path(folder, "worker")) as subscriber,
        closing(VllmEngine([*command, *_FLAGS.split(), *flags])) as engine,
    ):
        subscriber.wait(publisher.publish(model), timeout=600)
        state = subscriber.state_dict()
        publisher.files.update(subscriber.files())
        engine.start(ServeContext(session, subscriber, None, True, print))
        for _ in range(rounds):
            _step(state, share)
            subscriber.wait(publisher.publish(state), timeout=600)
            engine.update()
            updates.append(engine.last_pause)
            answers.append(engine.generate(_PROBE, Asker()))
            engine.reload()
            reloads.append(engine.last_pause)
            if engine.generate(_PROBE, Asker()) != answers[-1]:
                raise AssertionError("an update and a reload of one version give different logprobs")
    if len({tuple(answer[0].logprobs) for answer in answers}) == 1 < rounds:
        raise AssertionError("the updates have not changed the logprobs")
    return updates, reloads


def _step(state: dict[str, torch.Tensor], share: float) -> None:
    """One unit in the last place, at random places, as a small learning rate does."""
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        bits = tensor.view(-1).view(torch.int16)
        bits[torch.randint(len(bits), [round(len(bits) * share)])] ^= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="With 16-bit weights.")
    parser.add_argument("--share", type=float, default=0.01, help="Of the weights that each version changes.")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.update(CPU_ENVIRONMENT | dict(os.environ))
    torch.manual_seed(0)
    setups = {
        "Sparse, with the CPU's repacking off": ["--worker-extension-cls=simulations.bench.plain_gemm.PlainGemm"],
        "Dense, as vLLM is on a CPU": [],
    }
    rows = []
    for name, flags in setups.items():
        update, reload = map(statistics.median, pauses(options.model, options.share, options.rounds, flags))
        rows.append([name, milliseconds(update), milliseconds(reload), f"{update / reload:.2f}"])
    title = f"{options.model}, {options.share:.1%} changed, median of {options.rounds}, on {describe_machine()}"
    print_table(title, ["Path", "Pause for an update", "Pause for a full reload", "Ratio"], rows)


if __name__ == "__main__":
    main()
