"""What p2psync sends to SGLang and reads from it, against SGLang's source. Importing SGLang would need CUDA."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from p2psync.integrations.sglang import command as sglang_command
from p2psync.integrations.sglang import engine, gate_setup, loader, routes
from p2psync.protocol.rollouts import Constraint, Prompt, Sampling

INSTALLED = importlib.util.find_spec("sglang")
GIVEN = os.environ.get("SGLANG_SOURCE") or (INSTALLED and INSTALLED.submodule_search_locations[0]) or ""
SOURCES = GIVEN.split(os.pathsep)  # make test-integrations gives the oldest release and the newest

pytestmark = pytest.mark.integrations

SERVER = "srt/entrypoints/http_server.py"
REQUESTS = "srt/managers/io_struct.py"
SAMPLES = [routes.SampleToDraw([1, 2], 0, 4), routes.SampleToDraw([3], 2**63, 4)]
EVERYTHING = Sampling(
    stop_token_ids=(7,), stop=("a",), prompt_logprobs=True, top_logprobs=2, tools=[{}], chat_template_kwargs={"a": 1}
)
GENERATE = routes.generate_call(SAMPLES, EVERYTHING)
CALLS = [
    *(routes.PAUSE, routes.BEGIN, routes.load_call(2, "0-0-1"), routes.END, routes.RESUME, GENERATE),
    routes.probe_call([1, 2]),
    routes.tokenize_call(Prompt(0, text="a"), EVERYTHING),
    routes.tokenize_call(Prompt(0, messages=[]), EVERYTHING),
]


@pytest.fixture(autouse=True, scope="module", params=SOURCES, ids=lambda source: Path(source).parent.name)
def each_source(request):
    global SOURCE
    if not (request.param and Path(request.param).is_dir()):
        pytest.skip("needs SGLang's source: run make test-integrations")
    SOURCE = request.param
    nodes_of.cache_clear()
    settings.cache_clear()


def release():
    return re.search(r"__version__ = version = '(.*)'", Path(SOURCE, "_version.py").read_text())[1]


def by_release(before_1_0, since):
    return before_1_0 if release().startswith("0.") else since


@cache
def nodes_of(file):
    return list(ast.walk(ast.parse(Path(SOURCE, file).read_text())))


def definition(file, name):
    kinds = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    return next(node for node in nodes_of(file) if isinstance(node, kinds) and node.name == name)


def code(file, name):
    return ast.unparse(definition(file, name))


def fields(file, name):
    return {node.target.id: node for node in definition(file, name).body if isinstance(node, ast.AnnAssign)}


def handler(method, path):
    """Of the first route that fits."""
    for node in nodes_of(SERVER):
        for text in map(ast.unparse, getattr(node, "decorator_list", [])):
            is_general = text.startswith(f"app.api_route({path!r}") and repr(method.upper()) in text
            if is_general or text.startswith(f"app.{method}({path!r}"):
                return node
    raise AssertionError(f"SGLang has no {method} {path}")


@cache
def settings():
    files = [str(path.relative_to(SOURCE)) for path in Path(SOURCE, "srt/arg_groups/fields").glob("*.py")]
    classes = [(file, node.name) for file in files for node in nodes_of(file) if isinstance(node, ast.ClassDef)]
    return {name: node for place in classes for name, node in fields(*place).items()}


def test_the_release_is_supported():
    sglang_command.check_release(release())


@pytest.mark.parametrize(("path", "body"), CALLS, ids=[path for path, _ in CALLS])
def test_each_route_takes_what_is_sent(path, body):
    schema = re.search(r"\w+(ReqInput|Request)", ast.unparse(handler("post", path).args.args[0].annotation))[0]
    known = fields("srt/entrypoints/openai/protocol.py" if path == "/tokenize" else REQUESTS, schema)
    assert body.keys() <= known.keys()
    assert {name for name, node in known.items() if node.value is None} <= body.keys()
    for name, value in body.items():
        annotation = ast.unparse(known[name].annotation)
        assert not annotation.startswith("Literal") or repr(value) in annotation


def is_admin(method, path):
    levels = Path(SOURCE, "srt/utils/auth_levels.json")
    if levels.exists():
        return json.loads(levels.read_text())[path] != "normal"
    return "ADMIN" in "".join(map(ast.unparse, handler(method, path).decorator_list))


def test_the_admin_key_goes_to_the_routes_that_want_it():
    for path, _ in [*CALLS, (routes.FLUSH, {})]:
        assert is_admin("post", path) == (path not in ("/generate", "/tokenize"))
    for path in (routes.INFO, routes.READY):
        assert not is_admin("get", path)


def test_the_settings_exist_with_the_defaults_that_are_assumed():
    given = vars(sglang_command.SglangCommand(["sglang", "serve"]).given)
    later = {"dense_dwdp_size", "shared_experts_dwdp_size", "enable_hi_engram"}
    for name in given.keys() - {"config", "custom_weight_loader", "model_path"} - by_release(later, {"smg_grpc_mode"}):
        assert ast.literal_eval(settings()[name].value) == given[name], name
    assert {"model_path", "tp_size", "weight_version", "enable_deterministic_inference"} <= settings().keys()
    assert "nargs='*'" in ast.unparse(settings()["custom_weight_loader"])
    file = by_release("srt/utils/common.py", "srt/entrypoints/server_utils.py")
    assert "resolved_dict()" in code(file, "build_server_info")
    assert "'version': __version__" in ast.unparse(handler("get", routes.INFO))
    assert {*engine.ENVIRONMENT, sglang_command.GRPC_VARIABLE, "SGLANG_PLUGINS"} <= fields_assigned("srt/environ.py")
    assert all(
        repr(each) in ast.unparse(nodes_of("srt/arg_groups/choices.py")[0]) for each in sglang_command.LOAD_FORMATS
    )
    assert all(definition("srt/server_args.py", name) for name in engine.COMMAND_CHECKS)


def fields_assigned(file):
    return {ast.unparse(node.targets[0]) for node in nodes_of(file) if isinstance(node, ast.Assign)}


def flags_of(name):
    texts = [node.value for node in ast.walk(settings()[name]) if isinstance(node, ast.Constant)]
    return {sglang_command._flag(name), *(text for text in texts if re.fullmatch(r"--[\w-]+", str(text)))}


def test_every_spelling_of_a_flag_is_read_and_no_other_is_taken_for_an_abbreviation():
    read = {
        *sglang_command._settings_parser()._option_string_actions,
        *sglang_command._key_parser()._option_string_actions,
    }
    for name in settings():
        if sglang_command._flag(name) in read:
            assert flags_of(name) <= read
        else:
            assert not [flag for flag in flags_of(name) if any(each.startswith(flag) for each in read)]


def test_the_loader_is_called_with_the_model():
    runner = code("srt/model_executor/model_runner_components/weight_updater.py", "update_weights_from_tensor")
    assert "custom_loader = dynamic_import(load_format)" in runner
    assert "custom_loader(self.get_model(), named_tensors)" in runner
    scheduler = code("srt/managers/scheduler_components/weight_updater.py", "update_weights_from_tensor")
    steps = ["runner.weight_updater.update_weights_from_tensor(", by_release(".barrier(", "control_request_barrier(")]
    assert sorted(steps, key=scheduler.index) == steps  # by the barrier, every outcome is counted
    own = by_release("[get_parallel().tp_rank]", "[parallel.tp_size * parallel.pp_rank + parallel.tp_rank]")
    assert own in code("srt/managers/tp_worker.py", "deserialize_own_rank")
    assert "Base64Bytes" in ast.unparse(fields(REQUESTS, "UpdateWeightsFromTensorReqInput")["serialized_named_tensors"])


def test_the_cache_can_be_flushed_in_a_pause_and_stays_empty():
    scheduler = "srt/managers/scheduler.py"
    is_paused = by_release("self._engine_paused", "self.pause_state.paused")
    assert f"ignore_waiting={is_paused}" in code(scheduler, "flush_cache")
    assert "200 if ret.success else HTTPStatus.BAD_REQUEST" in ast.unparse(handler("post", routes.FLUSH))
    for name in ("event_loop_normal", "event_loop_overlap"):
        loop = code(scheduler, name)
        assert re.search(rf"if {is_paused}:\n.*\n\s*continue", loop[: loop.index("get_next_batch_to_run")])


def test_the_loader_clears_the_embeddings_of_media_that_a_flush_may_leave():
    assert ("embedding_cache" in code("srt/managers/scheduler.py", "flush_cache")) == by_release(False, True)
    file = loader.MEDIA_MODULE.removeprefix("sglang.").replace(".", "/") + ".py"
    assert "embedding_cache = MultiModalStaticCache(" in code(file, "init_mm_embedding_cache")
    assert "def clear(self)" in code("srt/mem_cache/multimodal_cache.py", "MultiModalStaticCache")


def test_plugins_load_before_the_check_of_keys_is_looked_up():
    assert "load_plugins()" in code("cli/serve.py", "serve")
    assert "load_plugins()" in ast.unparse(nodes_of("launch_server.py")[0])
    for file in ("cli/serve.py", "launch_server.py"):  # or the server would take the check before the plugin wraps it
        imports = [node for node in nodes_of(file)[0].body if isinstance(node, ast.ImportFrom)]
        assert not [node for node in imports if "http_server" in node.module]
    if by_release(True, False):
        setup = code(SERVER, "_setup_and_run_http_server")
        assert "from sglang.srt.utils.auth import add_api_key_middleware" in setup
        assert "add_api_key_middleware(app, api_key=get_serving().api_key, admin_api_key=" in setup
        assert "add_middleware" not in setup
    else:
        call = "add_api_key_middleware(app, get_keys=lambda: (get_serving().api_key, get_serving().admin_api_key))"
        _, found, after = ast.unparse(nodes_of(SERVER)[0]).partition(call)
        assert found and "add_middleware" not in after
    assert "ConfigArgumentMerger(parser)" in code("srt/server_args.py", "prepare_server_args")


def test_the_gate_on_sglangs_own_plugin_loader_config_reader_and_check_of_keys(tmp_path):
    keys = gate_setup.GateSetup(gate_setup.UserKeys(["user"], "admin"))
    flags, environment = keys.prepare(tmp_path / "access")
    command = [sys.executable, Path(__file__).with_name("gate_check.py"), SOURCE, *flags]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_generate_takes_the_sampling_and_gives_the_fields_that_are_read():
    sent = set(GENERATE[1]["sampling_params"][0])
    for constraint in (Constraint(json={}), Constraint(choice=["a"]), Constraint(grammar="a")):
        sent.update(routes.generate_call(SAMPLES, Sampling(structured_outputs=constraint))[1]["sampling_params"][0])
    assert sent <= fields("srt/sampling/sampling_params.py", "SamplingParams").keys()
    assert sent <= fields("api/v1/api_types.py", "SamplingParams").keys()
    assert GENERATE[1].keys() <= fields("api/v1/api_types.py", "GenerateRequest").keys()
    writers = ["srt/managers/tokenizer_manager.py", "srt/utils/weight_versions.py", "srt/managers/schedule_batch.py"]
    keys = {node.value for file in writers for node in nodes_of(file) if isinstance(node, ast.Constant)}
    for schema in (
        routes.CompletionReply,
        routes.CompletionInfo,
        routes.FinishReason,
        routes.VersionSpan,
        routes.ProbeReply,
        routes.ProbeInfo,
    ):
        assert set(schema.__struct_fields__) <= keys
    assert "(logprob, token_id, None)" in code(writers[0], "detokenize_logprob_tokens")
    assert "tokens" in fields("srt/entrypoints/openai/protocol.py", "TokenizeResponse")


def test_repacked_fp8_scales_are_marked_and_can_be_turned_off():
    assert "format_ue8m0 = True" in code(
        "srt/layers/quantization/fp8_utils.py", "requant_block_scale_ue8m0_for_deepgemm"
    )
    assert "SGLANG_ENABLE_JIT_DEEPGEMM" in fields_assigned("srt/environ.py")


def test_logprobs_are_from_after_the_temperature():
    forward = code("srt/layers/sampler.py", "Sampler")
    assert forward.index("logits.div_(sampling_info.temperatures)") < forward.index("torch.log(probs)")
