"""What is refused of vLLM's command and of its resolved settings, and where it listens. No vLLM starts here."""

import pytest
from msgspec.structs import replace

from p2psync.errors import UsageError
from p2psync.integrations.vllm import launch, messages
from p2psync.integrations.vllm.command import VllmCommand, check_settings
from p2psync.integrations.vllm.engine import VllmEngine

SERVE = ["vllm", "serve", "{model}"]
SETUP = messages.VllmSettings(
    1, 1, False, 1, "bfloat16", None, None, "processed_logprobs", model="/m", host="127.0.0.1"
)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def config_flag(tmp_path):
    def write(text):
        (tmp_path / "vllm.yaml").write_text(text)
        return ["--config", str(tmp_path / "vllm.yaml")]

    return write


@pytest.mark.parametrize(
    "flags",
    [
        "--offload-group-size 2",
        "--offload_group_size=2",
        "--offload-g 2",
        "--cpu-offload-gb 0.5",
        "--enable-eplb",
        "--no-enable-eplb --enable_epl",
        "--load-format ipc_cache",
        "--load_format=IPC_CACHE",
        "--load-f dummy",
        "--model-share-config.peers=host:1",
    ],
)
def test_what_would_keep_old_weights_is_refused_in_any_spelling(flags):
    with pytest.raises(UsageError, match="out of vLLM's command"):
        VllmEngine([*SERVE, *flags.split()])


@pytest.mark.parametrize("text", ["offload_group_size: 2", "enable-eplb: true", "load-format: ipc_cache"])
def test_what_would_keep_old_weights_is_refused_in_a_config_file(config_flag, text):
    with pytest.raises(UsageError, match="or config file"):
        VllmEngine([*SERVE, *config_flag(text)])


def test_what_is_turned_off_is_not_refused(config_flag):
    flags = config_flag("enable-eplb: true\nheadless: false\nload-format: dummy\ncpu-offload-gb: 0")
    command = VllmCommand([*SERVE, "--no-enable-eplb", "--offload-group-size=0", "--load-format", "auto", *flags])
    assert command.values("--enable-eplb") is None and command.value("--load-format") == "auto"


@pytest.mark.parametrize(("text", "message"), [("a: [", "cannot be read"), ("- a", "must map flags")])
def test_a_bad_config_file_is_named(config_flag, text, message):
    with pytest.raises(UsageError, match=f"vllm.yaml {message}"):
        VllmCommand([*SERVE, *config_flag(text)])


def test_vllm_listens_on_loopback_unless_the_user_says_otherwise(config_flag):
    def added(*flags):
        return launch.with_flags(VllmCommand([*SERVE, *flags]), launch.flags_for(False, None))[
            len(SERVE) + len(flags) :
        ]

    assert "--host 127.0.0.1" in " ".join(added())
    assert "--host" not in added("--hos=::1") + added(*config_flag("host: localhost"))
    assert VllmCommand([*SERVE, "--uds", "socket", "--host", "0.0.0.0"]).host is None


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "worker.example"])
def test_beyond_loopback_a_key_is_needed(config_flag, monkeypatch, host):
    command = ["no-such-folder/vllm", "serve", "{model}", f"--host={host}"]  # the program is checked after the host
    for open_one in (command, [*command[:3], *config_flag(f"host: {host!r}")]):
        with pytest.raises(UsageError, match="--no-api-key"):
            VllmEngine(open_one)
    with pytest.raises(UsageError, match="key is empty"):
        VllmEngine([*command, "--api-key", ""], "key")
    for allowed in ([command, "key"], [command, None, True], [[*command, "--api_key", "key"]]):
        with pytest.raises(UsageError, match="no program"):
            VllmEngine(*allowed)
    assert VllmCommand(["env", "VLLM_API_KEY=key", *command]).has_own_key
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert VllmCommand(command).has_own_key


def test_the_plugin_cannot_be_turned_off():
    with pytest.raises(UsageError, match="add p2psync to VLLM_PLUGINS"):
        VllmCommand(["env", "VLLM_PLUGINS=other", *SERVE])


def test_block_fp8_is_not_quantised_again(monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "1")
    assert launch.environment(launch.Installation("0.32.0", "", []))["VLLM_USE_DEEP_GEMM_E8M0"] == "0"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"refused_flags": ("--enable-eplb",)}, "take --enable-eplb out"),
        ({"load_format": "ipc_cache"}, "shared with other engines"),
        ({"host": ""}, "--no-api-key"),
        ({"model": "/other"}, "has loaded '/other'"),
        ({"has_outside_cache": True}, "could answer for old weights"),
        ({"has_unknown_hosts": True}, "give it --nnodes"),
        ({"api_servers": 2}, "take --api-server-count out"),
        ({"logprobs_mode": "raw_logprobs"}, "--rollouts needs"),
    ],
)
def test_resolved_settings_are_checked_too(changes, message):
    check_settings(replace(SETUP, host="", has_key=True), "/m", takes_rollouts=True, is_open_allowed=False)
    with pytest.raises(UsageError, match=message):
        check_settings(replace(SETUP, **changes), "/m", takes_rollouts=True, is_open_allowed=False)
