"""Building OpenAI's replies, stream chunks and errors."""

import secrets
import time
from typing import Any

from p2psync.integrations.builtin.http.completion_job import JobStarted, TokenGenerated
from p2psync.integrations.builtin.http.requests import CompletionRequest

Json = dict[str, Any]


class ResponseBuilder:
    """Builds one request's whole reply, or the chunks of its stream, and counts its tokens. The routes call it."""

    def __init__(self, request: CompletionRequest, start: JobStarted) -> None:
        self._request = request
        self._start = start
        self._id = f"{'chatcmpl' if request.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._begun_choices = set[int]()
        self._completion_tokens = 0

    def whole(self, steps: list[TokenGenerated]) -> Json:
        by_choice: list[list[TokenGenerated]] = [[] for _ in range(self._start.choices)]
        for step in steps:
            by_choice[step.choice].append(step)
        return self._envelope([self._choice(each, "message") for each in by_choice]) | self._usage()

    def chunk(self, step: TokenGenerated) -> Json:
        return self._envelope([self._choice([step], "delta")])

    def usage_chunk(self) -> Json:
        return self._envelope([]) | self._usage()

    def _envelope(self, choices: list[Json]) -> Json:
        chat = "chat.completion.chunk" if self._request.options.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat if self._request.is_chat else "text_completion",
            "created": self._created,
            "model": self._request.options.model,
            "system_fingerprint": f"p2psync-version-{self._start.version}",
            "weight_version": self._start.version,
            "choices": choices,
        }

    def _usage(self) -> Json:
        read = self._start.prompt_tokens
        written = self._completion_tokens
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

    def _choice(self, steps: list[TokenGenerated], key: str) -> Json:
        index = steps[0].choice
        text = "".join(step.text for step in steps)
        role = {} if index in self._begun_choices else {"role": "assistant"}
        self._begun_choices.add(index)
        self._completion_tokens += len(steps)
        logprobs = _chat_logprobs if self._request.is_chat else _completion_logprobs
        return {
            "index": index,
            **({key: role | {"content": text}} if self._request.is_chat else {"text": text}),
            "token_ids": [step.token for step in steps],
            "logprobs": None if self._request.top_logprobs is None else logprobs(steps),
            "finish_reason": steps[-1].finish_reason,
        }


def error_body(status: int, message: str, parameter: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _completion_logprobs(steps: list[TokenGenerated]) -> Json:
    return {
        "tokens": [step.logprobs[0][0] for step in steps],
        "token_logprobs": [step.logprobs[0][1] for step in steps],
        # Several tokens can have one text, which then has the chance of the likeliest.
        "top_logprobs": [dict(sorted(step.logprobs, key=lambda pair: pair[1])) for step in steps],
        "text_offset": [step.offset for step in steps],
    }


def _chat_logprobs(steps: list[TokenGenerated]) -> Json:
    def entry(token: str, logprob: float) -> Json:
        is_whole = "\N{REPLACEMENT CHARACTER}" not in token
        return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if is_whole else None}

    rows = ([entry(*pair) for pair in step.logprobs] for step in steps)
    return {"content": [drawn | {"top_logprobs": top_logprobs} for drawn, *top_logprobs in rows]}
