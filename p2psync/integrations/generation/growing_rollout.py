"""One sample while an engine generates it."""

from collections.abc import Sequence
from typing import Any

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import UsageError
from p2psync.integrations.generation.text_stream import TextStream
from p2psync.protocol.records import NOTHING, Position
from p2psync.protocol.rollouts import Alternatives, Delta, FinishReason, Request, Rollout


class GrowingRollout:
    """Takes a sample's tokens one by one, streams them if the asker wants that, and gives the `Rollout` at the end.

    The engine must stop once `is_over`, which a stop string or a cancellation can also make it.
    """

    def __init__(self, index: int, prompt: list[int], request: Request, tokenizer: Any, asker: Asker) -> None:
        sampling = request.sampling
        if sampling.stop and tokenizer is None:
            raise UsageError("the version has no tokenizer, so use stop_token_ids in place of stop")
        self.prompt = prompt
        self.sampling = sampling
        self.tokens: list[int] = []
        self.prompt_logprobs: list[float] | None = None
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._tokenizer = tokenizer
        self._asker = asker
        self._logprobs: list[float] = []
        self._top_logprobs: list[Alternatives] = []
        self._first_position = NOTHING
        self._last_position = NOTHING
        before = prompt if request.continues_prompt else []
        self._text = TextStream(self._decode, before, sampling.stop, sampling.include_stop_str_in_output)
        # Decoding at each token takes many times as long as decoding once.
        self._pieces: list[str] | None = [] if sampling.stop or asker.stream else None

    @property
    def is_over(self) -> bool:
        return self.finish_reason is not None or self._asker.is_cancelled

    def add(
        self, token: int, logprob: float, likeliest: Alternatives, position: Position, ending: FinishReason | None
    ) -> None:
        """`position` is that of the weights that made the token. `ending` is set for the engine's last token."""
        is_first = not self.tokens
        self._first_position = position if is_first else self._first_position
        self._last_position = position
        self.tokens.append(token)
        self._logprobs.append(logprob)
        top = [likeliest] if self.sampling.top_logprobs else []
        self._top_logprobs += top
        self.finish_reason = ending
        if self._pieces is None:
            return
        text = self._text.add(token, ending is not None, may_stop=len(self.tokens) > self.sampling.min_tokens)
        self._pieces.append(text)
        if self._text.has_stopped:
            self.finish_reason = "stop"
        if self._asker.stream is not None:
            prompt = self.prompt if is_first else []
            self._asker.stream(Delta(self._index, [token], [logprob], text, position, self.finish_reason, top, prompt))

    def rollout(self) -> Rollout:
        assert self.finish_reason is not None
        text = self._text.whole(self.tokens) if self._pieces is None else "".join(self._pieces)
        return Rollout(
            *(self.prompt, self.tokens, self._logprobs, text, self.finish_reason, self._first_position),
            last_position=self._last_position,
            prompt_logprobs=self.prompt_logprobs,
            top_logprobs=self._top_logprobs or None,
        )

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=self.sampling.skip_special_tokens))
