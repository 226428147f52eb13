"""What converting names costs: `publish` and `apply` of a live mixture of experts, against a dense model."""

import statistics
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers

from p2psync.tensors import views
from simulations.bench.local_swarm import local_swarm, settle
from simulations.bench.measuring import describe_machine, milliseconds, print_table, timed
from simulations.bench.steps import is_identical

_SIZES = {"vocab_size": 1024, "hidden_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8, "head_dim": 128}
_EXPERTS = 32
_EXPERT_WIDTH = 512  # so that each of an expert's three matrices has 1 MiB
_STEPS = 21
_CHANGED = 0.012


def _model(kind: str) -> Any:
    settings = {
        "qwen3": {"intermediate_size": _EXPERTS * _EXPERT_WIDTH},
        "qwen3_moe": {"num_experts": _EXPERTS, "moe_intermediate_size": _EXPERT_WIDTH},
    }
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=8, **_SIZES, **settings[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _train(model: Any) -> None:
    for parameter in model.parameters():
        lanes = views.as_integers(parameter.data).view(-1)
        lanes[torch.randint(len(lanes), [int(_CHANGED * len(lanes))])] ^= 1


def print_report() -> None:
    """The two models take turns, so that they meet the same noise."""
    kinds = {"Dense": "qwen3", "Mixture": "qwen3_moe"}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in kinds}
    models = {name: (_model(kind), _model(kind)) for name, kind in kinds.items()}
    with ExitStack() as stack:
        swarms = {name: stack.enter_context(local_swarm(threads=1)) for name in kinds}
        for _ in range(_STEPS + 2):
            for name, (publisher, subscriber) in swarms.items():
                trained, served = models[name]
                _train(trained)
                publish = timed(partial(publisher.publish, trained))
                settle(publisher)
                times[name].append((publish, timed(partial(subscriber.apply, served))))
    if not all(is_identical(served.state_dict(), trained.state_dict()) for trained, served in models.values()):
        raise SystemExit("a live model differs from the trainer's")
    dense, mixture = ([*map(statistics.median, zip(*times[name][2:], strict=True))] for name in kinds)
    rows = [
        (call, milliseconds(one), milliseconds(other), f"{other / one:.2f}")
        for call, one, other in zip(["`publish`", "`Subscriber.apply`"], dense, mixture, strict=True)
    ]
    print_table("A live mixture of experts, against a dense model", ["Call", "Dense", "Mixture", "Ratio"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(describe_machine())
    print_report()
