"""The parts of the SGLang integration that run without SGLang."""

import multiprocessing
import re
import shlex
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import pytest
import torch

from p2psync.cli.handlers.engine_choice import choose_engine
from p2psync.cli.handlers.serve import split_words
from p2psync.client.rollouts.asker import Asker
from p2psync.errors import EngineError, UsageError
from p2psync.integrations.serving.shared_lease import SOCKET_VARIABLE
from p2psync.integrations.sglang import command as sglang_command
from p2psync.integrations.sglang import rollouts, routes
from p2psync.integrations.sglang.engine import SglangEngine
from p2psync.integrations.sglang.version_checks import SglangVersion
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Prompt, Request, Sampling
from tests.integrations.serving.test_shared_lease import sharing
from tests.integrations.sglang import stand_in
from tests.integrations.sglang.stand_in import TinyModel
from tests.support.processes import LOOPBACK, PATIENCE, eventually, free_port
from tests.support.weights import assert_same, clone

START = ["sglang", "serve", "--model-path", "{model}"]
CONFIG = {"config.json": b'{"vocab_size": 50}'}
load = resolve_name(routes.LOADER)


def test_the_command_on_the_page_is_taken():
    page = (Path(__file__).parents[3] / "docs/integrations/sglang.md").read_text()
    argv = shlex.split(re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("30000", str(free_port())))
    invite, command = split_words([word for word in argv[2:] if word not in ("--rollouts", "--")], argv)
    assert invite == "invite"
    assert isinstance(choose_engine([sys.executable, *command[1:]], None, None, None), SglangEngine)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantization fp8", "--quantization .* would alter"),
        ("--dp=2", "--dp-size"),
        ("--data-parallel-size 2", "--dp-size"),
        ("--speculative-algo EAGLE", "draft model"),
        ("--enable-lmcache", "old weights"),
        ("--enable-flex", "--enable-flexkv .* old weights"),
        ("--radix-cache-backend=flexkv", "old weights"),
        ("--enable-unified-cache-external-linker", "old weights"),
        ("--enable-mm-global-cache", "old weights"),
        ("--offload-group 4", "--offload-group-size .* a copy"),
        ("--enable-paged-experts", "a copy"),
        ("--kt-weight-path a", "a copy"),
        ("--enable-eplb", "wrong place"),
        ("--language-only", "another server"),
        ("--load-format dummy", "--load-format dummy"),
        ("--grpc-port 1", "check of keys"),
        ("--config a.yaml", "as flags"),
        ("--conf=a.yaml", "as flags"),
        ("--host 0.0.0.0", "--no-api-key"),
        ("--host=", "--no-api-key"),
        ("--ho :: --admin-api-key k", "--no-api-key"),
        ("--api-key=", "key is empty"),
        ("--port x", "invalid int"),
        ("--port 0", "from 1 to 65535"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        sglang_command.SglangCommand([*START, *flags.split()])


def test_the_command_keeps_the_users_loaders_and_states_the_dtype():
    given = [*START, "--custom-weight-loader", "a.b", "--dtype", "half", "--host", "0.0.0.0"]
    added = ["--dtype", "float16", "--weight-version", "0-0-3", "--custom-weight-loader", "a.b", routes.LOADER]
    for command in ([*given, "--api-key", "k"],), (given, "k"), (given, None, True):
        assert sglang_command.SglangCommand(*command).words("float16", "0-0-3") == given + added
    with pytest.raises(EngineError, match="are bfloat16, and --dtype half would alter"):
        sglang_command.SglangCommand(given, "k").words("bfloat16", "0-0-3")


def test_some_settings_are_refused_only_for_rollouts():
    command = sglang_command.SglangCommand([*START, "--allow-auto-truncate"])
    with pytest.raises(UsageError, match="--allow-auto-truncate"):
        command.check(takes_rollouts=True)


def test_grpc_is_refused_in_the_environment_too(monkeypatch):
    monkeypatch.setenv("SGLANG_GRPC_PORT", "50051")
    with pytest.raises(UsageError, match="--grpc-port"):
        sglang_command.SglangCommand(START)


def test_a_port_in_use_and_a_missing_program_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="cannot listen"):
        SglangEngine([sys.executable, *START, "--port", str(taken.getsockname()[1])])
    with pytest.raises(UsageError, match="no program"):
        SglangEngine(["/nowhere/sglang", *START[1:]])


def test_releases():
    for release in ("0.5.23", "0.5.23.post1", "0.5.30+cu130", "1.0.1"):
        sglang_command.check_release(release)
    for release in ("0.5.9", "1.1.0", "1.1.0rc1", "None"):
        with pytest.raises(UsageError, match="not supported"):
            sglang_command.check_release(release)


@pytest.mark.parametrize(
    ("tokens", "sampling", "message"),
    [
        ([1], {"top_p": 0.9}, "top_p"),
        ([1], {"top_k": 5}, "top_k"),
        ([], {}, "is empty"),
        ([1], {"min_p": 0.1}, "min_p"),
        ([1], {"stop_token_ids": (50,)}, "below 50"),
        ([1, 2, 3], {}, "context of 3"),
        ([50], {}, "token 50"),
    ],
)
def test_requests_that_sglang_must_not_get(tokens, sampling, message):
    request = Request([Prompt(0, tokens)], Sampling(**sampling))
    with pytest.raises(UsageError, match=message):
        rollouts.generate(None, request, rollouts.ModelLimits(50, 3), Position(0, 0, 1), Asker())


def test_a_rollout_names_the_oldest_version_that_made_a_token():
    def read(reason, *spans):
        versions = [dict(zip(("version", "start", "end"), span, strict=True)) for span in spans]
        drawn = [[-0.5, 4, None], [-1.5, 2, None]]
        meta = {"finish_reason": {"type": reason}, "output_token_logprobs": drawn, "weight_versions": versions}
        completion = msgspec.convert({"text": "a", "meta_info": meta}, routes.CompletionReply)
        return rollouts.as_rollout([1], completion, Position(0, 0, 7))

    rollout = read("stop", ("0-0-8", 0, 0), ("0-0-9", 0, 1), ("0-0-10", 1, 2))
    assert (rollout.version, rollout.completion_ids, rollout.logprobs) == (9, [4, 2], [-0.5, -1.5])
    assert rollout.last_version == 10
    assert read("length").version == 7
    with pytest.raises(EngineError, match="gave up"):
        read("abort")
    with pytest.raises(EngineError, match="something else updates it"):
        read("stop", ("default", 0, 2))


def load_as_a_worker():
    load(model := TinyModel(), [])
    return {name: tensor.float().tolist() for name, tensor in model.state_dict().items()}


@pytest.fixture(scope="module")
def publisher(module_nodes):
    return module_nodes.publisher()


@pytest.fixture
def lend(publisher):
    def lend(weights, files=CONFIG):
        publisher.files = files
        publisher.wait(publisher.publish(weights), nodes=0, timeout=PATIENCE)
        return publisher._session.lease()

    return lend


@pytest.fixture
def shared(tmp_path, monkeypatch):
    with sharing(tmp_path, monkeypatch, "SGLang") as shared:
        yield shared


@pytest.mark.integrations
class TestOnANode:
    def test_every_worker_gets_the_lent_version_though_a_newer_one_waits(self, nodes, publisher, shared):
        sent = TinyModel()
        subscriber = nodes.subscriber(publisher.invite)
        subscriber.wait(version := publisher.publish(sent), PATIENCE)
        spawn = multiprocessing.get_context("spawn")
        with subscriber._session.lease() as lease, shared.offering(lease, {}) as loan:
            assert Path(shared.environment[SOCKET_VARIABLE]).parent.stat().st_mode & 0o077 == 0
            load(here := TinyModel(), [])
            with pytest.raises(EngineError, match="1 of SGLang's 2 workers"):
                loan.results(2, list[str])
            publisher.wait(publisher.publish(TinyModel()), nodes=0, timeout=PATIENCE)
            with ProcessPoolExecutor(1, spawn) as other:
                there = other.submit(load_as_a_worker).result()
            loan.results(2, list[str])
        assert_same(here.state_dict(), sent.state_dict())
        assert_same({name: torch.tensor(values).bfloat16() for name, values in there.items()}, sent.state_dict())
        assert subscriber.wait(version + 1, PATIENCE) == version + 1

    def test_the_loader_takes_nothing_from_a_request(self, lend, shared):
        sent = TinyModel()
        model = TinyModel()
        foreign = list(TinyModel().state_dict().items())
        before = clone(model.state_dict())
        with lend(sent) as lease:
            load(model, foreign)
            assert_same(model.state_dict(), before)
            with shared.offering(lease, {}):
                load(model, foreign)
        assert_same(model.state_dict(), sent.state_dict())
        load(later := TinyModel(), foreign)
        assert not torch.equal(later.lm_head.weight, sent.lm_head.weight)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda state: {f"other.{name}": value for name, value in state.items()}, "no tensor for the model's"),
            (lambda state: {name: value for name, value in state.items() if "up_" not in name}, "up_proj.*architec"),
            (lambda state: state | {"norm.weight": torch.ones(32)}, "norm.weight' is F32, .* round to BF16"),
            (lambda state: state | {"fused.weight": torch.ones(2, 2).half()}, "is F16, .* round to BF16"),
            (lambda state: state | {"norm.weight": torch.ones(3).bfloat16()}, "size mismatch"),
        ],
    )
    def test_a_version_that_the_model_does_not_take_whole_is_reported(self, lend, shared, change, message):
        with lend(change(TinyModel().state_dict())) as lease, shared.offering(lease, {}) as loan:
            load(TinyModel(), [])
            with pytest.raises(EngineError, match=message):
                loan.results(1, list[str])

    def test_a_tensor_that_fails_its_checksum_is_reported(self, lend, shared):
        with lend(TinyModel()) as lease:
            entry = lease.weights.table.tensors["norm.weight"]
            wrong = lease.checksums.replacing({entry: lease.checksums[entry] ^ 1})
            with shared.offering(replace(lease, checksums=wrong), {}) as loan:
                load(TinyModel(), [])
                with pytest.raises(EngineError, match=r"'norm\.weight' fails its checksum"):
                    loan.results(1, list[str])

    @pytest.mark.parametrize(
        ("tensor", "files", "message"),
        [
            (torch.ones(2, 2).bfloat16(), {"adapter_config.json": b"{}"}, "is an adapter"),
            (torch.ones(2, 2).bfloat16(), {}, "has no config.json"),
            (torch.ones(2, 2).bfloat16(), {"config.json": b"7"}, "not a JSON object"),
            (
                torch.ones(2, 2, dtype=torch.int32),
                {"config.json": b'{"quantization_config": {"bits": 4}}'},
                "quantised",
            ),
            (torch.ones(2, 2, dtype=torch.int8), CONFIG, "quantised"),
        ],
    )
    def test_versions_that_sglang_cannot_load(self, lend, tensor, files, message):
        name = "lora_A.weight" if "adapter_config.json" in files else "w"
        with lend({name: tensor}, files) as lease, pytest.raises(EngineError, match=message):
            SglangVersion(lease)

    def test_serve_outlives_an_engine_that_exits(self, nodes, publisher):
        publisher.files = CONFIG
        publisher.publish(TinyModel())
        program = nodes.folder / "sglang"
        listing = nodes.folder / "listing"
        program.write_text('#!/bin/sh\nls "$3" >> listing\nexit 3\n')
        program.chmod(0o700)
        command = [program, *START[1:], "--port", free_port()]
        serve = nodes.start("serve", publisher.invite, "--home", "h", "--listen", LOOPBACK, "--", *command)
        eventually(lambda: listing.exists() and listing.read_text().split() == ["config.json", "model.safetensors"] * 2)
        serve.terminate()
        assert re.search(r"SGLang .*\b3\b", serve.communicate(timeout=PATIENCE)[1])
        assert not (nodes.folder / "h/engine").exists()

    def test_serve_resumes_only_after_a_load_that_ended_well(self, nodes):
        publisher = nodes.publisher(files=CONFIG)
        calls = nodes.folder / "calls"
        failures = nodes.folder / "failures"
        pause, begin, end, resume = (call[0] for call in (routes.PAUSE, routes.BEGIN, routes.END, routes.RESUME))
        write = routes.load_call(1, "")[0]
        update = [pause, routes.FLUSH, begin, write, end, resume]
        proof = 2 * update

        def publish(failing_loads):
            calls.write_text("")
            failures.write_text(str(failing_loads))
            publisher.publish(model := TinyModel())
            return model.logprobs([3])[-1].tolist()

        def check_serves(logprobs, expected_calls):
            publisher.wait(nodes=1, timeout=PATIENCE, serving=True)
            assert calls.read_text().split() == expected_calls
            made = publisher.generate(["abc"], seed=5, n=2, timeout=PATIENCE)
            found = [(each.prompt_ids, each.completion_ids, each.logprobs, each.version) for each in made]
            assert found == [([3], [seed], [logprobs[seed]], publisher.version) for seed in (5, 6)]

        first = publish(0)
        command = [sys.executable, stand_in.__file__, *START, "--port", free_port()]
        command += ["--api-key", "one", "--admin-api-key", "other"]
        options = ["--home", "h", "--listen", LOOPBACK, "--rollouts"]
        nodes.start("serve", publisher.invite, *options, "--", *command)
        check_serves(first, 2 * proof)  # the model has two parts
        check_serves(publish(0), update)
        check_serves(publish(1), [*update[:4], write, end, resume])
        check_serves(publish(2), [*update[:4], write, *2 * proof])  # by a new SGLang
