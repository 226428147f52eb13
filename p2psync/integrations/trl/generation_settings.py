"""GRPOTrainer's settings for generation, as the options of `Publisher.generate`."""

from collections.abc import Mapping
from typing import Any

from p2psync.client.rollouts.prompts import read_sampling
from p2psync.errors import UsageError

_SAMPLING_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}
_IGNORED_OPTIONS = {"pad_token_id", "bos_token_id", "cache_implementation", "use_cache"}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1}


def check_trainer(trainer: Any) -> None:
    """Raises for whatever the swarm could not do. It needs only what a trainer has before `Trainer.__init__` ends."""
    arguments = trainer.args
    own = {name: getattr(arguments, name, None) for name in _SAMPLING_NAMES}
    _sampling_from(
        trainer, own | {"max_new_tokens": arguments.max_completion_length} | (arguments.generation_kwargs or {})
    )


def sampling_of(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's settings as sampling options, or raises if one has none."""
    return _sampling_from(trainer, getattr(trainer, "generation_kwargs", {}))


def _sampling_from(trainer: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    if trainer.use_vllm:
        raise UsageError("the swarm's engines generate, so set use_vllm=False")
    if trainer.tools:
        raise UsageError("tools and environments cannot be used: TRL would generate the later turns by itself")
    if trainer._is_vlm:
        raise UsageError("the swarm takes text only: for a text task, pass the tokenizer as processing_class")
    given = {name: value for name, value in settings.items() if value is not None}
    stop = given.pop("eos_token_id", [])
    is_sampled = given.pop("do_sample", True)
    for name, value in given.items():
        if name not in _SAMPLING_NAMES and name not in _IGNORED_OPTIONS and value != _NEUTRAL.get(name):
            raise UsageError(
                f"{name}={value!r} cannot be sent to the swarm, which takes only {', '.join(_SAMPLING_NAMES)}"
            )
    if "max_new_tokens" not in given:
        raise UsageError("the swarm needs a limit to generate up to: set max_completion_length")
    sampling = {_SAMPLING_NAMES[name]: value for name, value in given.items() if name in _SAMPLING_NAMES}
    sampling["stop_token_ids"] = [stop] if isinstance(stop, int) else [token for token in stop if token is not None]
    read_sampling(sampling)
    return sampling if is_sampled else sampling | {"temperature": 0.0}
