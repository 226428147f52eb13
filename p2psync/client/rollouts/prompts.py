"""Turning the arguments of `Publisher.generate` into prompts with seeds."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from p2psync.client.arguments import check_count
from p2psync.codec.packing import Packed
from p2psync.errors import UsageError
from p2psync.protocol.rollouts import MAX_SEED, Prompt, Sampling


class PromptSet(Packed, frozen=True):
    """What one call of `generate` asks for, once its arguments have been checked."""

    prompts: list[Prompt]
    sampling: Sampling
    max_lag: int


def read_sampling(options: Mapping[str, Any]) -> Sampling:
    if unknown := sorted(set(options) - set(Sampling.__struct_fields__)):
        raise UsageError(f"{unknown[0]!r} is not a sampling option: those are {', '.join(Sampling.__struct_fields__)}")
    try:
        return msgspec.convert({name: _plain(value) for name, value in options.items() if value is not None}, Sampling)
    except msgspec.ValidationError as error:
        raise UsageError(f"a sampling option is wrong: {error}") from None


def read_prompts(prompts: Iterable[Any], seed: int | Iterable[int] | None, n: int) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise UsageError("prompts must be a list, of which each is text, token ids or chat messages")
    given = list(prompts)
    seeds = _plain(seed)
    if not isinstance(seeds, list):
        first = secrets.randbits(62) if seed is None else check_count("seed", seed)
        seeds = [first + number * n for number in range(len(given))]
    if len(seeds) != len(given):
        raise UsageError(f"there are {len(seeds)} seeds for {len(given)} prompts")
    seeds = [check_count("seed", each) % (MAX_SEED - n) for each in seeds]
    return [_read_prompt(number, *pair) for number, pair in enumerate(zip(given, seeds, strict=True))]


def _read_prompt(number: int, given: Any, seed: int) -> Prompt:
    content = _plain(given)
    if not isinstance(content, str | list) or not content:
        raise UsageError(f"prompt {number} must be text, token ids or chat messages, and not empty")
    if isinstance(content, str):
        kind = "text"
    elif isinstance(content[0], Mapping):
        kind = "messages"
    else:
        kind = "tokens"
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode({"seed": seed, kind: content}), type=Prompt)
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"prompt {number} cannot be sent: {error}") from None


def _plain(value: Any) -> Any:
    """Convert tensors, arrays and their scalars to Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range | set):
        return [_plain(item) for item in value]
    return value
