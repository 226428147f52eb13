"""Turning the arguments of `Publisher.submit` and `generate` into a request."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from p2psync.client.arguments import check_count, check_timeout
from p2psync.codec.packing import Packed
from p2psync.errors import UsageError
from p2psync.ipc.jobs import JobTerms
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import MAX_SEED, Prompt, Request, Sampling
from p2psync.system.extras import require


class PromptSet(Packed, frozen=True):
    """What one call of `submit` or `generate` asks for, once its arguments have been checked."""

    request: Request
    max_lag: int
    batch_size: int | None
    timeout: float | None

    def terms(self, last: Position | None) -> JobTerms:
        return JobTerms(last, self.max_lag, self.timeout, self.batch_size)


def read_call(
    prompts: Iterable[Any],
    max_lag: int,
    seed: int | Iterable[int] | None,
    batch_size: int | None,
    timeout: float | None,
    options: Mapping[str, Any],
) -> PromptSet:
    sampling = read_sampling(options)
    lag = check_count("max_lag", max_lag)
    size = None if batch_size is None else check_count("batch_size", batch_size)
    if size == 0:
        raise UsageError("batch_size must be 1 or more")
    check_timeout(timeout)
    request = Request(read_prompts(prompts, seed, sampling.n), sampling, may_share_batch=seed is None)
    return PromptSet(request, lag, size, None if timeout is None else float(timeout))


def read_sampling(options: Mapping[str, Any]) -> Sampling:
    """Also takes vLLM's spellings: `top_k=-1`, one `stop` string, and a number for `prompt_logprobs`."""
    if unknown := sorted(set(options) - set(Sampling.__struct_fields__)):
        raise UsageError(f"{unknown[0]!r} is not a sampling option: those are {', '.join(Sampling.__struct_fields__)}")
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    if given.get("top_k") == -1:
        del given["top_k"]
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if type(given.get("prompt_logprobs")) is int:
        if given["prompt_logprobs"] not in (0, 1):
            raise UsageError("prompt_logprobs gives only the prompt's own tokens, so it must be true, 0 or 1")
        given["prompt_logprobs"] = True
    if isinstance(given.get("tools"), list):
        given["tools"] = list(map(_schema_of, given["tools"]))
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(given), type=Sampling)
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"a sampling option is wrong: {error}") from None


def _schema_of(tool: Any) -> Any:
    """A chat template also takes a Python function for a tool, and describes it by its signature and docstring."""
    if not callable(tool):
        return tool
    require("serve", "transformers")
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # its own errors have no common base
        raise UsageError(f"a function in tools cannot be described: {error}") from None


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
    if isinstance(content, Mapping):
        raise UsageError(
            f"prompt {number} is one message, and a chat is a list of them: pass [messages] as the prompts"
        )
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
    except (msgspec.MsgspecError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"prompt {number} cannot be sent: {error}") from None


def _plain(value: Any) -> Any:
    """Convert tensors, arrays and their scalars to Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range | set):
        is_token_ids = {int}.issuperset(map(type, value))  # which need no call each
        return list(value if is_token_ids else map(_plain, value))
    return value
