"""The sampler against plain forward passes, and the small parts around it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from p2psync.errors import EngineError, UsageError
from p2psync.integrations.builtin.model_lock import ModelLock
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.generation.text_stream import TextStream
from p2psync.protocol.rollouts import Prompt, Request, Sampling
from tests.support.models import END, tiny_model, tiny_tokenizer
from tests.support.processes import eventually

pytestmark = pytest.mark.integrations

PROMPTS = [Prompt(1, [5, 6, 7, 8, 9]), Prompt(100, [10]), Prompt(200, [11, 12, 13])]


@torch.no_grad()
def expected_logprobs(model, rollout, sampling):
    tokens = rollout.completion_ids
    logits = model(torch.tensor([rollout.prompt_ids + tokens])).logits[0, -len(tokens) - 1 : -1].float()
    logits = transformers.TopKLogitsWarper(sampling.top_k or 999)(None, logits / (sampling.temperature or 1))
    logits = transformers.TopPLogitsWarper(sampling.top_p)(None, logits)
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {"temperature": 0.7, "top_k": 40, "top_p": 0.8}),
        ("llama", {}, {"temperature": 0}),
        ("gpt2", {}, {}),
        ("mistral", {"sliding_window": 4}, {}),
        ("mamba", {}, {}),
    ],
)
def test_logprobs_in_a_padded_shrinking_batch_are_those_of_a_plain_pass(kind, settings, options):
    model = tiny_model(kind=kind, initializer_range=0.2, **settings)
    stops = tuple(range(20, 50))
    sampling = Sampling(n=3, max_tokens=10, stop_token_ids=stops, **options)
    rollouts = Sampler(model).rollouts(Request(PROMPTS, sampling))
    assert [each.prompt_ids for each in rollouts] == [prompt.tokens for prompt in PROMPTS for _ in range(3)]
    for rollout in rollouts:
        assert rollout.logprobs == pytest.approx(expected_logprobs(model, rollout, sampling), abs=1e-3)
        *before, last = (token in (*stops, END) for token in rollout.completion_ids)
        assert not any(before) and rollout.finish_reason == ("stop" if last else "length")
        assert last or len(rollout.completion_ids) == 10


def test_each_token_is_read_once():
    model = tiny_model()
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(tuple(inputs[0].shape)))
    Sampler(model).rollouts(Request(PROMPTS, Sampling(n=2, max_tokens=3)))
    assert widths == [(3, 5), (6, 1), (6, 1)]


def test_tokens_come_as_often_as_their_logprobs_say():
    request = Request([Prompt(0, [5])], Sampling(n=4000, max_tokens=1, top_k=4))
    rollouts = Sampler(tiny_model(initializer_range=0.4)).rollouts(request)
    counts = Counter(each.completion_ids[0] for each in rollouts)
    chances = {each.completion_ids[0]: torch.tensor(each.logprobs).exp().item() for each in rollouts}
    assert len(counts) == 4
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(chances, abs=0.025)


def test_a_sample_follows_all_of_its_own_seed_and_nothing_else():
    def tokens(*seeds, n=1):
        request = Request([Prompt(seed, [5]) for seed in seeds], Sampling(n=n, max_tokens=8))
        return [each.completion_ids for each in Sampler(tiny_model()).rollouts(request)]

    assert tokens(7, n=2) == tokens(8, 7)[::-1]
    assert tokens(7) != tokens(7 + 2**32)


def test_what_cannot_be_sampled_is_an_error():
    model = tiny_model()
    with pytest.raises(UsageError, match="no tokenizer"):
        Sampler(model).rollouts(Request([Prompt(0, text="a")], Sampling()))
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(EngineError, match="NaN"):
        Sampler(model).rollouts(Request(PROMPTS, Sampling()))


def test_text_waits_for_whole_characters_and_for_what_may_be_a_stop():
    tokenizer = tiny_tokenizer()
    stream = TextStream(tokenizer.decode, tokenizer.encode("日本"), ["ENDS"])
    pieces = [stream.add(token, False) for token in tokenizer.encode("éENaENDS")]
    assert pieces == ["", "é", "", "", "ENa", "", "", "", ""] and stream.has_stopped


def test_an_urgent_turn_passes_those_that_wait():
    lock = ModelLock()
    order = []

    def take(name):
        with lock.take(is_urgent=name == "update"):
            order.append(name)

    with ThreadPoolExecutor(3) as pool, lock.take():
        for waiting, name in enumerate(["first", "second", "update"], 2):
            pool.submit(take, name)
            eventually(lambda waiting=waiting: len(lock._queue) == waiting)
    assert order == ["update", "first", "second"]
