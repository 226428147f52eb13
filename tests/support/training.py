"""Real trainers around the tiny model, and the snippets of the integrations' pages."""

import re
from pathlib import Path

import torch
import transformers

from tests.support.models import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[2]
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
QUIET = {
    "use_cpu": True,
    "bf16": False,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
# TRL turns it on by default. Transformers renamed it within the range that p2psync accepts.
QUIET[next(name for name in _CHECKPOINTING if hasattr(transformers.TrainingArguments, name))] = False
PROMPTS = ["one", "two and", "three é", "4"]


def plain_trainer(folder, callbacks, model=None, **settings):
    rows = [{"input_ids": [number, 7, 8, 9], "labels": [number, 7, 8, 9]} for number in range(10, 26)]
    arguments = transformers.TrainingArguments(str(folder / "output"), **QUIET | {"max_steps": 3} | settings)
    model = tiny_model() if model is None else model
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tiny_tokenizer(), callbacks=callbacks
    )


def varied_reward(completion_ids, **_):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def grpo_parts(folder, prompts=PROMPTS, **settings):
    import datasets
    import trl

    sizes = {"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    return {
        "model": tiny_model(initializer_range=0.1),
        "reward_funcs": varied_reward,
        "args": trl.GRPOConfig(str(folder / "output"), **QUIET | sizes | settings),
        "train_dataset": datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
        "processing_class": tiny_tokenizer(),
    }


def copy_of(model, dtype=None):
    return {name: tensor.to(dtype or tensor.dtype, copy=True) for name, tensor in model.state_dict().items()}


def differing(one, other):
    """The names under which two states do not have the same dtype and bits."""

    def bits(tensor):
        return tensor.dtype, tensor.shape, tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes()

    both = one.keys() & other.keys()
    return sorted(
        name for name in one.keys() | other.keys() if name not in both or bits(one[name]) != bits(other[name])
    )


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "integrations" / page).read_text(), re.DOTALL)
