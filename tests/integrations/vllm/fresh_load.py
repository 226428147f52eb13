"""What a vLLM that p2psync did not start answers. Each job gets a new process and engine, forked after the imports."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.lora.request import LoRARequest


def answer(out, prompt, options, adapters, messages):
    engine = LLM(**options)
    assert "p2psync" not in WeightTransferEngineFactory._registry
    answers = []
    for number, path in enumerate(adapters or [None], 1):
        adapter = path and LoRARequest(str(number), number, path)
        sampling = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
        if messages:
            (done,) = engine.chat(messages, sampling, use_tqdm=False)
        else:
            (done,) = engine.generate({"prompt_token_ids": prompt}, sampling, lora_request=adapter, use_tqdm=False)
        tokens = list(done.outputs[0].token_ids)
        logprobs = done.outputs[0].logprobs
        answers.append([tokens, [each[token].logprob for token, each in zip(tokens, logprobs, strict=True)]])
    Path(out).write_text(json.dumps(answers))
    os._exit(0)


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        process = multiprocessing.get_context("fork").Process(target=answer, kwargs=job)
        process.start()
        process.join()
        assert process.exitcode == 0
