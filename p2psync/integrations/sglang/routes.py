"""SGLang's HTTP routes: every path and field that p2psync relies on."""

import base64
import http.client
import json
import pickle
import re
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import msgspec

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.generation.prompt_tokens import with_joined_parts
from p2psync.integrations.sglang.gate_setup import GATE_PATH, GateCommand
from p2psync.protocol.rollouts import Constraint, Prompt, Sampling

T = TypeVar("T")
RouteCall = tuple[str, dict[str, Any]]

LOADER = "p2psync.integrations.sglang.loader.load"

_PATIENCE_SECONDS = 1800.0
_SAME_NAMES = ["temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"]
_SAME_NAMES += ["ignore_eos", "skip_special_tokens"]
_NO_TENSORS = base64.b64encode(pickle.dumps([], protocol=4)).decode()  # each worker must be sent a list

# Requests under way go back to the queue, so that the cache can be flushed, and are then computed anew.
PAUSE: RouteCall = "/pause_generation", {"mode": "retract"}
BEGIN: RouteCall = "/begin_weight_update", {"selector": "all"}
END: RouteCall = "/end_weight_update", {}
RESUME: RouteCall = "/continue_generation", {"torch_empty_cache": False}
FLUSH = "/flush_cache"
INFO = "/server_info"
READY = "/ready"


def load_call(workers: int, label: str) -> RouteCall:
    """Returns the call that runs p2psync's loader in each worker. The cache must have been flushed already."""
    body = {"serialized_named_tensors": [_NO_TENSORS] * workers, "load_format": LOADER}
    return "/update_weights_from_tensor", body | {"flush_cache": False, "weight_version": label}


def tokenize_call(prompt: Prompt, sampling: Sampling) -> RouteCall:
    if prompt.messages is None:
        return "/tokenize", {"prompt": prompt.text, "add_special_tokens": True}
    messages = list(map(with_joined_parts, prompt.messages))  # SGLang would put spaces between the parts
    body = {"messages": messages, "add_generation_prompt": True, "add_special_tokens": False}
    return "/tokenize", body | _given({"tools": sampling.tools, "chat_template_kwargs": sampling.chat_template_kwargs})


class SampleToDraw(NamedTuple):
    """What differs between the samples of one batch."""

    prompt: list[int]
    seed: int
    max_tokens: int


def generate_call(samples: list[SampleToDraw], sampling: Sampling) -> RouteCall:
    shared = {name: getattr(sampling, name) for name in _SAME_NAMES} | _constraint(sampling.structured_outputs)
    shared |= {"min_new_tokens": sampling.min_tokens, "no_stop_trim": sampling.include_stop_str_in_output}
    shared |= _given({"stop": sampling.stop, "stop_token_ids": sampling.stop_token_ids})
    own = ({"sampling_seed": sample.seed % 2**63, "max_new_tokens": sample.max_tokens} for sample in samples)
    return "/generate", {
        "input_ids": [sample.prompt for sample in samples],
        "sampling_params": [shared | each for each in own],
        "return_logprob": True,
        **_given({"top_logprobs_num": sampling.top_logprobs}),
        **({"logprob_start_len": 0} if sampling.prompt_logprobs else {}),
    }


def _constraint(constraint: Constraint | None) -> dict[str, str]:
    if constraint is None:
        return {}
    if constraint.json is not None:
        return {"json_schema": json.dumps(constraint.json)}
    if constraint.grammar is not None:
        return {"ebnf": constraint.grammar}
    return {"regex": constraint.regex or "|".join(map(re.escape, constraint.choice or []))}


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def probe_call(tokens: list[int]) -> RouteCall:
    body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1, "temperature": 0.0}}
    return "/generate", body | {"return_logprob": True, "logprob_start_len": 0}


class TokenizeReply(msgspec.Struct):
    """The reply of /tokenize."""

    tokens: list[int]


class FinishReason(msgspec.Struct):
    """Why a completion ended."""

    type: str
    message: str | None = None


class VersionSpan(msgspec.Struct):
    """The tokens of a completion, from `start` up to `end`, that one weight version made."""

    version: str
    start: int
    end: int


class CompletionInfo(msgspec.Struct):
    """What /generate says about a completion. Each logprob comes with its token's id and text."""

    finish_reason: FinishReason
    output_token_logprobs: list[tuple[float, int, str | None]] = []
    output_top_logprobs: list[list[tuple[float | None, int, str | None]]] = []  # JSON has null for minus infinity
    input_token_logprobs: list[tuple[float | None, int, str | None]] = []
    weight_versions: list[VersionSpan] = []


class CompletionReply(msgspec.Struct):
    """One sample in the reply of /generate."""

    text: str
    meta_info: CompletionInfo


class ProbeInfo(msgspec.Struct):
    """The logprobs of a prompt's own tokens."""

    input_token_logprobs: list[tuple[float | None, int, str | None]]  # the first token has none


class ProbeReply(msgspec.Struct):
    """The reply of /generate to the proof's probe."""

    meta_info: ProbeInfo


class SglangClient:
    """`serve`'s client of one SGLang, with SGLang's own keys. Any thread may call it."""

    def __init__(self, host: str, port: int, api_key: str, admin_key: str) -> None:
        self._host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self._port = port
        self._api_key = api_key
        self._admin_key = admin_key

    def poll(self, path: str) -> bytes | None:
        """Returns the body of a GET, or None while SGLang is starting."""
        try:
            status, reply = self._send(path, None, self._api_key)
        except EngineError:
            return None
        if status not in (200, 503):
            raise _refusal(path, status, reply)
        return reply if status == 200 else None

    def control(self, call: RouteCall) -> None:
        """Makes a call with the admin key, and raises unless it succeeds."""
        status, reply = self._send(*call, self._admin_key)
        if status != 200:
            raise _refusal(call[0], status, reply)

    def flush(self) -> bool:
        """Flushes the prefix cache. Returns False if SGLang is not idle enough."""
        status, reply = self._send(FLUSH, {}, self._admin_key)
        if status not in (200, 400):
            raise _refusal(FLUSH, status, reply)
        return status == 200

    def tell_gate(self, command: GateCommand) -> None:
        self.control((GATE_PATH + command, {}))

    def has_gate(self) -> bool:
        """Closes the gate, and returns whether SGLang has one."""
        return self._send(GATE_PATH + GateCommand.CLOSE, {}, self._admin_key)[0] == 200

    def ask(self, call: RouteCall, schema: type[T], asker: Asker | None = None) -> T:
        """Makes a call with the ordinary key, and returns its reply. Status 400 is a `UsageError`."""
        status, reply = self._send(*call, self._api_key, asker)
        if status != 200:
            error = _refusal(call[0], status, reply)
            raise UsageError(str(error)) if status == 400 else error
        try:
            return msgspec.json.decode(reply, type=schema)
        except msgspec.DecodeError as error:
            raise EngineError(f"SGLang's reply to {call[0]} is not as expected: {error}") from error

    def _send(self, path: str, body: dict[str, Any] | None, key: str, asker: Asker | None = None) -> tuple[int, bytes]:
        """Returns the status and the body. http.client follows no redirect or proxy, so the key goes nowhere else."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            with closing(http.client.HTTPConnection(self._host, self._port, timeout=_PATIENCE_SECONDS)) as connection:
                connection.request(method, path, content, headers)
                with (asker or Asker()).hanging_up(connection.sock):  # at which SGLang aborts the request
                    reply = connection.getresponse()
                    return reply.status, reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"SGLang did not answer {path}: {error}") from error


def _refusal(path: str, status: int, reply: bytes) -> EngineError:
    return EngineError(f"SGLang answered {path} with {status}: {reply[:500].decode(errors='replace')!r}")
