"""PEFT models that would be signed as another model than the trainer's. Each cure that an error names is tried too."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale

import p2psync
from p2psync.checkpoint.side_files import side_files
from p2psync.integrations.peft import publish
from p2psync.integrations.trl import PublishCallback
from p2psync.tensors.huggingface.config_files import config_files
from tests.support.models import SIZES, nudge, save_tiny, tiny_model
from tests.support.processes import PATIENCE
from tests.support.training import copy_of, differing, plain_trainer

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = torch.tensor([[1, 40, 41, 42, 43]])


class Swarm:
    def __init__(self, nodes):
        self.publisher = nodes.publisher()
        self.subscriber = nodes.subscriber(self.publisher.invite)
        self.folder = nodes.folder
        self.stored = save_tiny(nodes.folder / "base", tiny_model(initializer_range=0.1))

    def base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.stored)

    def check_serves(self, model):
        """A fresh load of the last version, onto its base if it is an adapter, computes what `model` does."""
        self.subscriber.wait(self.publisher.version, PATIENCE)
        shutil.rmtree(saved := self.folder / "saved", ignore_errors=True)
        self.subscriber.save(saved)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
        torch.testing.assert_close(loaded(TOKENS).logits, model.eval()(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def swarm(module_nodes):
    return Swarm(module_nodes)


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["v_proj", "o_proj"], **options)


def added_by_transformers(base, config):
    base.add_adapter(config)
    return base


ADAPTED = {
    "PeftModel": peft.get_peft_model,
    "wrapped": lambda base, config: torch.nn.DataParallel(peft.get_peft_model(base, config)),
    "its base": lambda base, config: peft.get_peft_model(base, config).get_base_model(),
    "mixed": lambda base, config: peft.get_peft_model(base, config, mixed=True),
    "tuner": lambda base, config: peft.LoraModel(base, config, "default"),
    "injected": lambda base, config: peft.inject_adapter_in_model(config, base),
    "add_adapter": added_by_transformers,
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_publish_refuses_an_adapted_model_and_the_cure_works(swarm, kind):
    model = nudge(ADAPTED[kind](swarm.base(), lora()), 1)
    version = swarm.publisher.version
    with pytest.raises(p2psync.UsageError, match=r"p2psync\.integrations\.peft\.publish"):
        swarm.publisher.publish(model)
    for merge in [True] if kind == "mixed" else [True, False]:
        assert publish(swarm.publisher, model, merge=merge) == (version := version + 1)
        swarm.check_serves(model)


def test_a_model_with_a_peft_model_inside_is_refused(swarm):
    model = swarm.base()
    model.model = peft.get_peft_model(model.model, lora())
    with pytest.raises(p2psync.UsageError, match="PEFT adapter"):
        swarm.publisher.publish(model)
    with pytest.raises(p2psync.UsageError, match="give get_peft_model the whole"):
        publish(swarm.publisher, model)


def test_a_state_dict_still_reaches_a_workers_own_peft_model(swarm):
    model = nudge(peft.get_peft_model(swarm.base(), lora()), 1)
    swarm.subscriber.wait(swarm.publisher.publish(model.state_dict()), PATIENCE)
    swarm.subscriber.apply(worker := peft.get_peft_model(tiny_model(seed=1), lora()))
    assert not differing(copy_of(worker), copy_of(model))


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora")] + [{"kasa_config": {}}],
    ids=str,
)
def test_an_adapter_that_altered_its_base_goes_only_merged(swarm, options):
    model = nudge(peft.get_peft_model(swarm.base(), lora(**options)), 1)
    with pytest.raises(p2psync.UsageError, match=r"altered its base.*merged weights"):
        publish(swarm.publisher, model, merge=False)
    publish(swarm.publisher, model)
    swarm.check_serves(model)


def test_a_plain_adapter_beside_one_that_altered_the_base(swarm):
    model = peft.get_peft_model(swarm.base(), lora(init_lora_weights="olora"))
    model.add_adapter("plain", lora())
    model.set_adapter("plain")
    with pytest.raises(p2psync.UsageError, match="altered its base"):
        publish(swarm.publisher, model, merge=False)


def test_a_config_that_hides_the_start_is_refused_until_it_names_the_altered_base(swarm, tmp_path):
    model = nudge(peft.get_peft_model(swarm.base(), lora(init_lora_weights="pissa")), 1)
    model.peft_config["default"].init_lora_weights = True
    with pytest.raises(p2psync.UsageError, match=r"v_proj\.weight' is not that of"):
        publish(swarm.publisher, model, merge=False)
    altered = peft.get_peft_model(swarm.base(), lora(init_lora_weights="pissa")).unload()
    altered.save_pretrained(tmp_path, max_shard_size="20KB")
    model.peft_config["default"].base_model_name_or_path = str(tmp_path)
    publish(swarm.publisher, model, merge=False)
    swarm.check_serves(model)

    plain = peft.get_peft_model(swarm.base(), lora())
    plain.peft_config["default"].base_model_name_or_path = str(tmp_path)
    with pytest.raises(p2psync.UsageError, match="is not that of"):
        publish(swarm.publisher, plain, merge=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_base_that_was_only_cast_is_the_stored_one(swarm, dtype):
    version = swarm.publisher.version
    assert publish(swarm.publisher, peft.get_peft_model(swarm.base().to(dtype), lora()), merge=False) == version + 1


def test_base_weights_that_are_trained_must_be_in_the_adapter(swarm):
    model = peft.get_peft_model(swarm.base(), lora())
    model.get_base_model().model.norm.requires_grad_(True)
    with pytest.raises(p2psync.UsageError, match=r"'model\.norm\.weight' of the base.*modules_to_save"):
        publish(swarm.publisher, model, merge=False)
    model = nudge(peft.get_peft_model(swarm.base(), lora(modules_to_save=["model.norm"])), 1)
    publish(swarm.publisher, model, merge=False)
    swarm.check_serves(model)


def test_a_state_dict_is_refused_beside_a_whole_models_config(swarm, monkeypatch):
    monkeypatch.setattr(swarm.publisher, "files", {"config.json": (swarm.stored / "config.json").read_bytes()})
    for adapt in (peft.get_peft_model, added_by_transformers):
        with pytest.raises(p2psync.UsageError, match=r"peft\.publish"):
            swarm.publisher.publish(adapt(swarm.base(), lora()).state_dict())


def test_a_saved_adapter_that_altered_its_base_is_refused_until_it_is_converted(swarm, tmp_path):
    model = peft.get_peft_model(swarm.base(), lora(init_lora_weights="pissa"))
    model.save_pretrained(tmp_path / "start")
    nudge(model, 1).save_pretrained(tmp_path / "trained")
    with pytest.raises(p2psync.CheckpointError, match="altered its base"):
        swarm.publisher.publish(tmp_path / "trained")
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    swarm.publisher.publish(tmp_path / "converted")
    swarm.check_serves(model)


def test_the_callback_refuses_before_the_first_step(swarm, tmp_path):
    model = peft.get_peft_model(swarm.base(), lora(init_lora_weights="pissa"))
    trainer = plain_trainer(tmp_path, [PublishCallback(swarm.publisher, dtype=None, merge=False)], model)
    with pytest.raises(p2psync.UsageError, match="altered its base"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.fixture
def files(swarm):
    """The publisher's own, for one test."""
    yield swarm.publisher.files
    swarm.publisher.files = {}


def sent_config(swarm):
    swarm.subscriber.wait(swarm.publisher.version, PATIENCE)
    return json.loads(swarm.subscriber.files()["config.json"])


def test_the_files_of_an_adapters_folder_do_not_make_a_merged_model_its_base(swarm, files, tmp_path):
    model = nudge(peft.get_peft_model(swarm.base(), lora()), 1)
    model.save_pretrained(tmp_path)
    files |= side_files(tmp_path)
    with pytest.raises(p2psync.UsageError, match=r"leave adapter_config\.json out"):
        swarm.publisher.publish(model.merge_and_unload())


def test_another_adapters_config_is_refused_and_its_own_is_taken(swarm, files, tmp_path):
    peft.get_peft_model(swarm.base(), lora(lora_alpha=8)).save_pretrained(tmp_path)
    files |= side_files(tmp_path)
    with pytest.raises(p2psync.UsageError, match="lora_alpha=8, and this adapter has 64"):
        publish(swarm.publisher, peft.get_peft_model(swarm.base(), lora(lora_alpha=64)), merge=False)
    publish(swarm.publisher, model := nudge(peft.get_peft_model(swarm.base(), lora(lora_alpha=8)), 1), merge=False)
    swarm.check_serves(model)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "alpha_pattern": {"o_proj": 3}}])
def test_an_adapter_that_is_rescaled_goes_only_merged(swarm, options):
    model = nudge(peft.get_peft_model(swarm.base(), lora(**options)), 1)
    with rescale_adapter_scale(model, 4):
        with pytest.raises(p2psync.UsageError, match="is scaled by"):
            publish(swarm.publisher, model, merge=False)
        publish(swarm.publisher, model)
        swarm.check_serves(model)
    publish(swarm.publisher, model, merge=False)
    swarm.check_serves(model)


def test_an_adapted_head_is_untied_in_a_config_from_files_too(swarm, files):
    base = tiny_model(tie_word_embeddings=True)
    files |= config_files(base)
    model = nudge(peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"])), 1)
    publish(swarm.publisher, model)
    assert sent_config(swarm)["tie_word_embeddings"] is False
    assert json.loads(swarm.publisher.files["config.json"])["tie_word_embeddings"] is True
    swarm.check_serves(model)


def test_an_adapted_head_is_untied_in_the_text_part_of_a_multimodal_config(swarm):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SIZES | {"head_dim": 8}, vision_config=vision)
    assert config.text_config.tie_word_embeddings
    base = transformers.Gemma3ForConditionalGeneration(config)
    publish(swarm.publisher, peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"])))
    sent = sent_config(swarm)
    assert (sent["tie_word_embeddings"], sent["text_config"]["tie_word_embeddings"]) == (False, False)
