"""Real vLLM on a CPU with the models that people serve: mixtures, multimodal, quantised, drafts and replicas."""

import base64
import io
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import p2psync
from p2psync.checkpoint.side_files import side_files
from tests.integrations.vllm import test_live as live
from tests.integrations.vllm.test_live import MODULE, Served, fresh_answers, save, step, tiny_llama
from tests.integrations.vllm.test_live_faults import SIZES, tiny_mixture
from tests.support.processes import LOOPBACK
from tests.support.zoo import model_of

pytestmark = live.pytestmark

PLAIN = {"worker_extension_cls": "simulations.bench.plain_gemm.PlainGemm"}
STEPS = [("", 0.02), ("mlp", 0.1), ("down_proj", 0.2), ("k_proj", 0.3), ("", 1.0)]


def follow_a_live_model(nodes, model, *flags, quantize=None, is_plain=False, files=None, image=None):
    """Publishes five more versions. Each must answer as a fresh vLLM does with the folder of that version."""
    files = side_files(save(model, nodes.folder / "first")) | (files or {})
    served = Served(nodes, model, MODULE, *flags, files=files, quantize=quantize, is_plain=is_plain)
    served.wait_until_listening()
    answers = []
    folders = [nodes.folder / f"version-{number}" for number in range(len(STEPS))]
    with p2psync.Subscriber(served.publisher.invite, home=nodes.folder / "copy", listen=LOOPBACK) as subscriber:
        for (part, share), folder in zip(
            [*STEPS[:3], ("visual", 0.3), STEPS[4]] if image else STEPS, folders, strict=True
        ):
            step(model, part, share)
            subscriber.wait(served.publish(model), live.START_SECONDS)
            answers.append(served.answer() if image is None else served.answer_about(image))
            if quantize:
                subscriber.save(folder)
            else:
                save(model, folder)
                for name, content in files.items():
                    (folder / name).write_bytes(content)
    if image is not None:
        (rollout,) = served.publisher.generate(
            [live.messages_about(image)], temperature=0, max_tokens=8, ignore_eos=True
        )
        assert rollout.completion_ids == answers[-1][0]
    said = served.said()
    served.process.terminate()
    assert said.count("Starting vLLM 0") == 1 and "The update failed" not in said
    assert answers == fresh_answers(nodes.folder, folders, image=image, **(PLAIN if is_plain else {}))
    return said


def tiny_mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = SIZES | {"intermediate_size": 64, "num_local_experts": 4, "initializer_range": 0.1}
    return MixtralForCausalLM(MixtralConfig(vocab_size=live.VOCABULARY, **sizes)).to(torch.bfloat16)


def test_a_live_mixtral(nodes):
    assert "Updates are dense" in follow_a_live_model(nodes, tiny_mixtral())


def test_experts_that_are_kept_as_loaded_are_written_in_place(nodes):
    assert "Updates are sparse" in follow_a_live_model(nodes, tiny_mixture(64), is_plain=True)


def test_fp8_is_written_in_place(nodes):
    assert "Updates are sparse" in follow_a_live_model(nodes, tiny_llama(), quantize="fp8", is_plain=True)


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_quantised_weights_are_reloaded(nodes, quantize):
    assert "Updates are dense" in follow_a_live_model(nodes, tiny_llama(), quantize=quantize)


def test_a_multimodal_model_sees_an_image_with_each_versions_tower(nodes):
    """One step changes only the tower, so an image's cached embedding would show."""
    from PIL import Image

    tokens = dict(zip(["image", "video", "vision_start", "vision_end"], live.IMAGE_TOKENS, strict=True))
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
    text = SIZES | {"vocab_size": live.VOCABULARY, "intermediate_size": 256, "initializer_range": 0.1}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
    settings = {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}
    settings |= {f"{name}_token_id": token for name, token in tokens.items()}
    model = model_of("Qwen2_5_VLForConditionalGeneration", dtype=torch.bfloat16, **settings)
    processor = {"processor_class": "Qwen2_5_VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    files = {"preprocessor_config.json": json.dumps(processor | {"min_pixels": 56**2, "max_pixels": 56**2}).encode()}
    picture = io.BytesIO()
    Image.radial_gradient("L").resize((56, 56)).convert("RGB").save(picture, "PNG")
    image = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    follow_a_live_model(nodes, model, "--limit-mm-per-prompt.video=0", files=files, image=image)


def test_structured_output_and_vllms_own_tool_parser(nodes):
    import openai

    from p2psync.integrations.gateway import Gateway
    from tests.support.models import tiny_model, tiny_tokenizer

    tiny_tokenizer().save_pretrained(nodes.folder / "tokenizer")
    model = tiny_model(dtype=torch.bfloat16, hidden_size=128, max_position_embeddings=1024)
    flags = "--enable-auto-tool-choice", "--tool-call-parser=pythonic"  # a format that the gateway does not know
    served = Served(nodes, model, MODULE, *flags, files=side_files(nodes.folder / "tokenizer"))
    served.wait_until_listening()
    served.publisher.wait(nodes=1, timeout=live.START_SECONDS, serving=True)
    arguments = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    options = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 900}
    options["tools"] = [{"type": "function", "function": {"name": "f", "parameters": arguments}}]
    with (
        Gateway(nodes.folder / "trainer", "127.0.0.1:0") as gateway,
        openai.OpenAI(base_url=gateway.url, api_key="none", max_retries=0) as client,
    ):
        dictated = {"structured_outputs": {"choice": ["[f(a=1)]"]}}
        for more in ({"extra_body": dictated}, {"tool_choice": "required", "seed": 1}):
            (call,) = client.chat.completions.create(**options, **more).choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": 1})
        with pytest.raises(openai.BadRequestError, match="refused prompt 0"):
            client.chat.completions.create(**options, extra_body={"structured_outputs": {"regex": "("}})


def test_two_replicas_follow_one_node(nodes):
    model = tiny_llama()
    paths = []
    for number, (part, share) in enumerate([("", 0.0), *STEPS[:2]]):
        step(model, part, share)
        paths.append(save(model, nodes.folder / str(number)))
    fresh = fresh_answers(nodes.folder, paths[1:])
    served = Served(nodes, paths[0], live.documented_command(), "--data-parallel-size=2")
    served.wait_until_listening()
    for path, expected in zip(paths[1:], fresh, strict=True):
        served.publish(path)
        for replica in "01":
            served.headers["X-data-parallel-rank"] = replica
            assert served.answer() == expected
    assert served.said().count("Starting vLLM 0") == 1
    counts = re.findall(
        r'vllm:request_success_total\{engine="(\d)",finished_reason="length".*\} (\S+)', served.call("/metrics")
    )
    assert {engine for engine, count in counts if float(count) >= 2} == {"0", "1"}


def with_a_head_for_drafts(model, folder, seed):
    """GLM's MTP layer is one more layer, which Transformers drops. It has an embedding and a head of its own."""
    state = load_file(save(model, folder) / "model.safetensors")
    torch.manual_seed(seed)
    last = {name: each for name, each in state.items() if name.startswith("model.layers.1.")}
    shapes = {"enorm": [128], "hnorm": [128], "shared_head.norm": [128], "eh_proj": [128, 256]}
    shapes |= dict.fromkeys(["embed_tokens", "shared_head.head"], (live.VOCABULARY, 128))
    state |= {name.replace("layers.1.", "layers.2."): each.clone() for name, each in last.items()}
    state |= {f"model.layers.2.{name}.weight": torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return state["model.layers.2.enorm.weight"]


def test_a_head_for_drafts_follows_and_leaves_the_models_own_alone(nodes):
    settings = SIZES | {"vocab_size": live.VOCABULARY, "head_dim": 32, "moe_intermediate_size": 64}
    model = model_of("Glm4MoeForCausalLM", dtype=torch.bfloat16, max_position_embeddings=1024, **settings)
    paths = [nodes.folder / str(number) for number in range(3)]
    norms = []
    for number, path in enumerate(paths):
        step(model, "", 0.1)
        norms.append(with_a_head_for_drafts(model, path, number))
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    fresh = fresh_answers(nodes.folder, paths[1:], speculative_config=speculation, logprobs_mode="processed_logprobs")
    served = Served(nodes, paths[0], MODULE, "--speculative-config", json.dumps(speculation))
    served.wait_until_listening()
    for path, expected, norm in zip(paths[1:], fresh, norms[1:], strict=True):
        served.publish(path)
        assert served.answer() == expected
        assert torch.equal(torch.load(nodes.folder / "draft.pt")["model.layers.2.enorm.weight"], norm)
    assert served.said().count("Starting vLLM 0") == 1
