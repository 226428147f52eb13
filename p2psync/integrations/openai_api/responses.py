"""Building OpenAI's replies, stream chunks and errors, with vLLM's additions."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any

from p2psync.integrations.openai_api.requests import CompletionRequest
from p2psync.integrations.openai_api.tool_calls import parse_message
from p2psync.protocol.rollouts import Delta, Rollout

Json = dict[str, Any]
_Scored = list[tuple[str, float]]  # a token that was drawn, and then the likeliest at its place


def needs_tokenizer(asked: CompletionRequest) -> bool:
    names_tokens = asked.has_logprobs and not asked.options.return_tokens_as_token_ids
    return names_tokens or asked.may_call_tools


class ResponseBuilder:
    """Builds one request's whole reply, or the chunks of its stream. It remembers what each choice has been sent."""

    def __init__(self, asked: CompletionRequest, tokenizer: Any) -> None:
        self._asked = asked
        self._tokenizer = tokenizer
        self._id = f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._name_of = cache(self._token_name)
        self._sent_tokens = Counter[int]()
        self._sent_characters = Counter[int]()
        self._offsets = Counter[int]()
        self._finished = set[int]()
        self._has_opened = False

    def whole(self, rollouts: list[Rollout]) -> Json:
        choices = [self._last_part(index, rollout) for index, rollout in enumerate(rollouts)]
        reply = self._envelope(choices, *versions_of(rollouts)) | self._usage(rollouts)
        return reply | self._of_a_chats_prompt(choices[0])

    def opening_chunks(self, version: int) -> Iterator[Json]:
        """OpenAI's client assembles a chat's choices rightly only if each begins with an empty chunk, in order."""
        choices = self._asked.request.sampling.n
        self._has_opened = self._asked.is_chat and choices > 1
        for index in range(choices if self._has_opened else 0):
            logprobs = _chat_logprobs([]) if self._asked.has_logprobs else None
            empty: Json = {"delta": {"role": "assistant", "content": ""}, "token_ids": [], "logprobs": logprobs}
            yield self._envelope([{"index": index, **empty, "finish_reason": None}], version, version)

    def chunk(self, delta: Delta) -> Json:
        return self._chunk_of(self._choice(delta), delta.position.version, delta.position.version)

    def last_chunks(self, rollouts: list[Rollout]) -> Iterator[Json]:
        """Yields what no delta has brought: all of a rollout, if its engine does not stream."""
        for index, rollout in enumerate(rollouts):
            if index not in self._finished:
                yield self._chunk_of(self._last_part(index, rollout), rollout.version, rollout.last_version)
        if self._asked.options.stream_options.include_usage:
            yield self._envelope([], *versions_of(rollouts)) | self._usage(rollouts)

    def _chunk_of(self, choice: Json, first: int, last: int) -> Json:
        return self._envelope([choice], first, last) | self._of_a_chats_prompt(choice)

    def _envelope(self, choices: list[Json], first: int, last: int) -> Json:
        chat = "chat.completion.chunk" if self._asked.options.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat if self._asked.is_chat else "text_completion",
            "created": self._created,
            "model": self._asked.options.model,
            "system_fingerprint": f"p2psync-version-{first}",
            "weight_version": first,
            "last_weight_version": last,
            "choices": choices,
        }

    def _of_a_chats_prompt(self, choice: Json) -> Json:
        """vLLM has these beside a chat's choices, which share one prompt."""
        names = choice.keys() & {"prompt_token_ids", "prompt_logprobs"} if self._asked.is_chat else ()
        return {name: choice[name] for name in names}

    def _usage(self, rollouts: list[Rollout]) -> Json:
        read = sum(len(rollout.prompt_ids) for rollout in rollouts[:: self._asked.request.sampling.n])
        written = sum(len(rollout.completion_ids) for rollout in rollouts)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

    def _last_part(self, index: int, rollout: Rollout) -> Json:
        sent = self._sent_tokens[index]
        rest = Delta(
            *(index, rollout.completion_ids[sent:], rollout.logprobs[sent:]),
            *(rollout.text[self._sent_characters[index] :], rollout.position, rollout.finish_reason),
            *((rollout.top_logprobs or [])[sent:], rollout.prompt_ids),
        )
        choice = self._choice(rest)
        if rollout.prompt_logprobs is not None:
            scored = zip(rollout.prompt_ids[1:], rollout.prompt_logprobs, strict=True)
            choice["prompt_logprobs"] = [None, *({str(token): {"logprob": value}} for token, value in scored)]
        if self._asked.may_call_tools:
            self._take_apart(choice, rollout)
        return choice

    def _take_apart(self, choice: Json, rollout: Rollout) -> None:
        parsed = parse_message(rollout, self._asked.request.sampling.tools, self._tokenizer)
        message = choice[self._message_key]
        message["content"] = parsed.content
        if parsed.reasoning:
            message["reasoning"] = parsed.reasoning
        for number, call in enumerate(parsed.tool_calls[: None if self._asked.options.parallel_tool_calls else 1]):
            function = {"name": call.name, "arguments": call.arguments}
            described = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(described | ({"index": number} if self._is_stream else {}))
        if parsed.tool_calls and rollout.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"

    @property
    def _is_stream(self) -> bool:
        return self._asked.options.stream

    @property
    def _message_key(self) -> str:
        return "delta" if self._is_stream else "message"

    def _choice(self, delta: Delta) -> Json:
        index = delta.sample
        is_first = not self._sent_tokens[index]
        self._sent_tokens[index] += len(delta.completion_ids)
        self._sent_characters[index] += len(delta.text)
        if delta.finish_reason is not None:
            self._finished.add(index)
        message = ({"role": "assistant"} if is_first and not self._has_opened else {}) | {"content": delta.text}
        return {
            "index": index,
            **({self._message_key: message} if self._asked.is_chat else {"text": delta.text}),
            **({"prompt_token_ids": delta.prompt_ids} if is_first and self._asked.options.return_token_ids else {}),
            "token_ids": delta.completion_ids,
            "logprobs": self._logprobs(delta) if self._asked.has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _logprobs(self, delta: Delta) -> Json:
        drawn = zip(delta.completion_ids, delta.logprobs, strict=True)
        likeliest = delta.top_logprobs or [[]] * len(delta.logprobs)
        rows = ([pair, *others] for pair, others in zip(drawn, likeliest, strict=True))
        places = [[(self._name_of(token), logprob) for token, logprob in row] for row in rows]
        if self._asked.is_chat:
            return _chat_logprobs(places)
        lengths = (len(place[0][0]) for place in places)
        *offsets, self._offsets[delta.sample] = accumulate(lengths, initial=self._offsets[delta.sample])
        return _completion_logprobs(places) | {"text_offset": offsets}

    def _token_name(self, token: int) -> str:
        is_named = self._tokenizer is not None and not self._asked.options.return_tokens_as_token_ids
        return (is_named and str(self._tokenizer.decode([token]))) or f"token_id:{token}"


def versions_of(rollouts: list[Rollout]) -> tuple[int, int]:
    """Returns the oldest and the newest version that made any token."""
    return min(each.version for each in rollouts), max(each.last_version for each in rollouts)


def error_body(status: int, message: str, parameter: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _completion_logprobs(places: list[_Scored]) -> Json:
    return {
        "tokens": [place[0][0] for place in places],
        "token_logprobs": [place[0][1] for place in places],
        # Several tokens can have one text, which then has the chance of the likeliest.
        "top_logprobs": [dict(sorted(place, key=lambda pair: pair[1])) for place in places],
    }


def _chat_logprobs(places: list[_Scored]) -> Json:
    def entry(token: str, logprob: float) -> Json:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in token
        return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if is_whole else None}

    rows = ([entry(*pair) for pair in place] for place in places)
    return {"content": [drawn | {"top_logprobs": top_logprobs} for drawn, *top_logprobs in rows]}
