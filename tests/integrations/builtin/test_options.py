"""The sampling options against Transformers' own logits processors, and requests that share a batch."""

from concurrent.futures import wait
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import transformers

from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError
from p2psync.integrations.builtin.batcher import Batcher
from p2psync.integrations.builtin.model_lock import ModelLock
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Prompt, PromptError, Request, Sampling
from tests.support.models import CONTEXT, END, tiny_model, tiny_tokenizer
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.integrations

PROMPT = [5, 6, 7, 5]


@pytest.fixture
def sampler():
    return Sampler(tiny_model(initializer_range=0.2), tiny_tokenizer())


def one(sampler, prompt=None, **options):
    return sampler.rollouts(Request([prompt or Prompt(3, PROMPT)], Sampling(**{"max_tokens": 24} | options)))[0]


@torch.no_grad()
def expected_logprobs(model, rollout, *processors):
    tokens = torch.tensor([rollout.prompt_ids + rollout.completion_ids])
    logits = model(tokens).logits
    process = transformers.LogitsProcessorList(processors)
    places = range(len(rollout.prompt_ids), tokens.shape[1])
    values = [process(tokens[:, :at], logits[:, at - 1]).log_softmax(-1)[0, tokens[0, at]].item() for at in places]
    return pytest.approx(values, abs=1e-4)


def test_logprobs_are_from_after_the_penalty_and_min_p(sampler):
    rollout = one(sampler, repetition_penalty=1.5, temperature=0.7, min_p=0.2, min_tokens=5)
    assert rollout.logprobs == expected_logprobs(
        *(sampler.model, rollout, transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, END)),
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.MinPLogitsWarper(0.2),
    )


def test_presence_and_frequency_count_only_the_completion(sampler):
    def penalise(tokens, logits):
        counts = torch.bincount(tokens[0, len(PROMPT) :], minlength=logits.shape[1])
        return logits + 2.0 * (counts > 0) + 0.5 * counts

    rollout = one(sampler, presence_penalty=-2, frequency_penalty=-0.5, temperature=0)
    assert len(set(rollout.completion_ids)) < 20 and rollout.logprobs == expected_logprobs(
        sampler.model, rollout, penalise
    )


def test_what_may_end_a_rollout(sampler):
    first = one(sampler, temperature=0).completion_ids[0]
    sampler.model.generation_config.eos_token_id = first
    sampler = Sampler(sampler.model, sampler.tokenizer)
    assert one(sampler, temperature=0).completion_ids == [first]
    assert one(sampler, temperature=0, ignore_eos=True).finish_reason == "length"
    assert one(sampler, temperature=0, ignore_eos=True, stop_token_ids=(first,)).completion_ids == [first]
    assert first not in one(sampler, temperature=0, min_tokens=6).completion_ids[:6]


def test_a_stop_string_waits_for_min_tokens_and_may_be_kept(sampler):
    text = one(sampler, max_tokens=60).text
    stop = next(character for character in text[2:] if character.isalnum() and character.isascii())
    stopped = one(sampler, max_tokens=60, stop=(stop,))
    assert (stopped.text, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    assert one(sampler, max_tokens=60, stop=(stop,), include_stop_str_in_output=True).text == stopped.text + stop
    length = len(stopped.completion_ids)
    assert len(one(sampler, max_tokens=60, stop=(stop,), min_tokens=length).completion_ids) > length


def test_the_template_gets_tools_options_parts_and_parsed_calls(sampler):
    sampler.tokenizer.chat_template = (
        "{{ tools[0].function.name }} {{ mood }} {{ messages[0].content }}"
        " {{ messages[1].tool_calls[0].function.arguments.a }}"
    )
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    call = {"function": {"name": "f", "arguments": '{"a": 3}'}}
    prompt = Prompt(0, messages=[{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}])
    rollout = one(sampler, prompt, tools=[{"function": {"name": "f"}}], chat_template_kwargs={"mood": "calm"})
    assert sampler.tokenizer.decode(rollout.prompt_ids) == "f calm one two 3"


class HeldModel:
    """Lends a sampler as `SharedModel` does, and notes the rows of each forward pass."""

    def __init__(self, sampler):
        self.lock = ModelLock()
        self.rows = []
        self._model = SimpleNamespace(sampler=sampler, position=Position(0, 0, 1))
        sampler.model.lm_head.register_forward_hook(lambda _, given, __: self.rows.append(len(given[0])))

    @contextmanager
    def borrow(self):
        with self.lock.take():
            yield self._model

    def check_open(self):
        pass


def run_together(sampler, requests, askers=None):
    held = HeldModel(sampler)
    batcher = Batcher(held)
    with held.lock.take():  # the first is taken alone, and the others queue behind it
        batcher.submit(Request([Prompt(0, [9])], Sampling(max_tokens=1)), Asker())
        futures = [batcher.submit(*pair) for pair in zip(requests, askers or [Asker()] * len(requests), strict=True)]
    assert not wait(futures, PATIENCE).not_done
    return futures, held.rows[1:]


def shareable(tokens, **options):
    return Request([Prompt(len(tokens), tokens)], Sampling(ignore_eos=True, **options), may_share_batch=True)


def test_requests_without_a_seed_share_a_batch_and_keep_their_own_options(sampler):
    requests = [shareable([5], max_tokens=2), shareable([6, 7], max_tokens=4, top_k=3), shareable([8] * CONTEXT)]
    seeded = Request([Prompt(1, [4])], Sampling(max_tokens=3, ignore_eos=True))
    (short, long, bad, alone), rows = run_together(sampler, [*requests, seeded])
    assert rows == [2, 2, 1, 1, 1, 1, 1]
    assert isinstance(bad.exception(), PromptError)
    for future, request in [(short, requests[0]), (long, requests[1])]:
        assert future.result()[0].logprobs == pytest.approx(sampler.rollouts(request)[0].logprobs, abs=1e-4)
    assert alone.result() == sampler.rollouts(seeded, Position(0, 0, 1))


def test_a_request_that_breaks_its_batch_fails_alone(sampler):
    sampler.model.get_input_embeddings().weight.data[200] = torch.nan
    (good, bad), _ = run_together(sampler, [shareable([5], max_tokens=2), shareable([200], max_tokens=2)])
    assert len(good.result()[0].completion_ids) == 2 and isinstance(bad.exception(), EngineError)


def test_a_cancelled_request_leaves_its_batch(sampler):
    impatient = Asker(lambda delta: impatient.cancel())
    requests = [shareable([5], max_tokens=400), shareable([6], max_tokens=3)]
    (_, other), rows = run_together(sampler, requests, [impatient, Asker()])
    assert rows == [2, 1, 1] and len(other.result()[0].completion_ids) == 3
