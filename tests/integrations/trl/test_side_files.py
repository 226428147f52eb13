"""A live model's side files, against what Transformers itself saves."""

import importlib
import json

import pytest
import tokenizers
import torch
import transformers

from p2psync.integrations.trl import PublishCallback
from p2psync.integrations.trl.tokenizer_files import TokenizerFiles
from p2psync.tensors.huggingface.config_files import config_files
from tests.support.models import END, tiny_model, tiny_tokenizer
from tests.support.processes import PATIENCE
from tests.support.training import plain_trainer

pytestmark = pytest.mark.integrations


def saved_by(thing, folder):
    thing.save_pretrained(folder)
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def with_a_second_stop_token():
    model = tiny_model().bfloat16()
    model.generation_config.eos_token_id = [END, 7]
    model.generation_config.compile_config = transformers.CompileConfig()
    model.config.transformers_weights = "other.safetensors"
    return model


def classifier():
    config = tiny_model().config
    config.architectures = ["LlamaForCausalLM"]
    return transformers.LlamaForSequenceClassification(config)


@pytest.mark.parametrize("build", [tiny_model, with_a_second_stop_token, classifier])
def test_the_files_are_those_of_save_pretrained(build, tmp_path):
    model = build()
    before = model.config.to_dict(), config_files(model)
    assert config_files(torch.nn.DataParallel(model)) == before[1]
    assert model.config.to_dict() == before[0]
    assert before[1] == saved_by(model, tmp_path)


OWN_CODE = """
import torch, transformers
class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"
class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
OwnConfig.register_for_auto_class()
OwnModel.register_for_auto_class("AutoModel")
"""


def test_a_models_own_code_goes_with_the_config_that_names_it(tmp_path, monkeypatch):
    (tmp_path / "own_modeling.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_modeling")
    model = module.OwnModel(module.OwnConfig())
    files = config_files(model)
    assert sorted(files) == ["config.json", "own_modeling.py"]
    assert files == saved_by(model, tmp_path / "saved")


def test_each_version_has_the_configs_and_template_of_its_step(nodes, tmp_path):
    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(model := with_a_second_stop_token()), PATIENCE)
    assert subscriber.files() == saved_by(model, tmp_path / "saved")
    seen = []

    class Curriculum(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, processing_class, **_):
            processing_class.chat_template = f"step {state.global_step + 1}"
            model.generation_config.eos_token_id = [END, state.global_step + 11]

        def on_step_end(self, args, state, control, **_):
            subscriber.wait(publisher.version, PATIENCE)
            files = subscriber.files()
            seen.append((files["chat_template.jinja"], json.loads(files["generation_config.json"])["eos_token_id"]))

    plain_trainer(tmp_path, [PublishCallback(publisher), Curriculum()], max_steps=2).train()
    assert seen == [(b"step 1", [END, 11]), (b"step 2", [END, 12])]


CHANGES = [
    lambda it: setattr(it, "chat_template", {"default": "a", "tools": "b"}),
    lambda it: it.chat_template.update(tools="c"),
    lambda it: it.add_tokens(["<think>"]),
    lambda it: it.add_special_tokens({"eos_token": "<think>"}),
    lambda it: it.add_special_tokens({"extra_special_tokens": ["<tool>"]}),
    lambda it: setattr(it, "pad_token", "<s>"),
    lambda it: setattr(it, "model_max_length", 77),
    lambda it: setattr(it, "add_bos_token", True),
    lambda it: setattr(it.backend_tokenizer, "normalizer", tokenizers.normalizers.Lowercase()),
]


def test_a_tokenizer_is_saved_again_after_each_change_and_only_then(tmp_path):
    tokenizer = tiny_tokenizer()
    files = TokenizerFiles()
    last = files.of(tokenizer)
    for number, change in enumerate(CHANGES):
        change(tokenizer)
        assert files.of(tokenizer) != last, number
        last = files.of(tokenizer)
        assert last == saved_by(tokenizer, tmp_path / str(number))
        tokenizer(["a", "bc"], padding=True, truncation=True, max_length=number + 3)
        assert files.of(tokenizer) is last
    assert files.of(tiny_tokenizer()) == saved_by(tiny_tokenizer(), tmp_path / "other")


def test_a_processor_is_saved_again_when_a_part_changes(tmp_path):
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tiny_tokenizer())
    files = TokenizerFiles()
    assert files.of(processor) is files.of(processor)
    processor.tokenizer.add_tokens(["<think>"])
    assert b"<think>" in files.of(processor)["tokenizer.json"]
    processor.feature_extractor.sampling_rate = 8000
    assert files.of(processor) == saved_by(processor, tmp_path)
