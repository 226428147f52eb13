"""Settings from flags, the environment and a TOML file."""

import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import p2psync
from p2psync.cli.handlers import engine_choice, join, publish, serve
from p2psync.cli.main import app
from p2psync.cli.settings.config_file import read_config
from p2psync.cli.settings.values import SETTINGS
from p2psync.options.checks import PARSERS
from p2psync.options.node_settings import FLAGS
from p2psync.protocol.invite import Invite

ROOT = Path(__file__).parents[2]
A = "/ip4/127.0.0.1/tcp/1"
B = "/ip4/127.0.0.1/tcp/2"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "etc" / "node.toml").parent.mkdir(exist_ok=True)
        path.write_text(text, encoding)
        return path

    return write


@pytest.fixture
def arguments_of(monkeypatch):
    """What a command line hands to the work of its command."""
    calls = []
    for module, name in [(join, "run_join"), (publish, "run_publish"), (serve, "run_serve")]:
        monkeypatch.setattr(module, name, lambda *given: calls.append(given))
    monkeypatch.setattr(engine_choice, "choose_engine", lambda *given: given)

    def run(*words, **environment):
        result = CliRunner().invoke(app, list(map(str, words)), env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return calls.pop()

    return run


def test_a_flag_wins_over_the_environment_which_wins_over_the_file(arguments_of, config):
    path = config('max_upload = "1 MB/s"\nmax-download = "1 MB/s"\nmax_disk = "1 GB"\nlog_level = "error"')
    environment = {"P2PSYNC_MAX_UPLOAD": "2MB/s", "P2PSYNC_MAX_DOWNLOAD": "2MB/s", "P2PSYNC_MAX_DISK": ""}
    options = arguments_of("join", "--config", path, "--max-upload", "3MB/s", "--log-level", "info", **environment)[-1]
    assert (options.max_upload, options.max_download, options.max_disk) == (3e6, 2e6, 10**9)
    assert options.log_level == "info"  # though that is also the default


def test_the_home_follows_the_same_order(arguments_of, config):
    path = config('home = "filed"')
    assert arguments_of("join", P2PSYNC_CONFIG=str(path))[1] == path.parent / "filed"
    assert arguments_of("join", "--config", path, P2PSYNC_HOME="varied")[1] == Path("varied")
    assert arguments_of("join", "--config", path, "--home", "flagged", P2PSYNC_HOME="varied")[1] == Path("flagged")


def test_none_turns_off_what_the_file_set(arguments_of, config):
    path = config(f'mirror = "bucket"\nmax_upload = "1 MB/s"\npeer = "{A}"\npeers = "gone.txt"\nmax_disk = "1 GB"')
    flags = ["--mirror", "none", "--peer", "none", "--peers", "none", "--max-disk", "none"]
    options = arguments_of("join", "--config", path, *flags, P2PSYNC_MAX_UPLOAD="none")[-1]
    assert (options.mirror, options.max_upload, options.peers, options.max_disk) == (None, None, [], None)


def test_lists_numbers_and_switches(arguments_of, config):
    environment = {"P2PSYNC_PEER": f"{A}, {B}", "P2PSYNC_KEEP_VERSIONS": "7", "P2PSYNC_ROLLOUTS": "Yes"}
    *_, rollouts, _, options = arguments_of("serve", **environment)
    assert (rollouts, options.peers, options.keep_versions) == (True, [A, B], 7)
    path = config(f'peers = ["{B}"]\nlisten = []\nrollouts = true\ninvite = "invite"', "utf-16")
    invite, *_, rollouts, _, options = arguments_of("serve", "--config", path, "--no-rollouts")
    assert (invite, rollouts, options.peers, options.listen) == (str(path.parent / "invite"), False, [B], [])


def test_a_trainer_takes_an_invite_from_its_file_but_not_from_the_environment(arguments_of, config):
    assert "for-workers" not in arguments_of("publish", P2PSYNC_INVITE="for-workers")
    assert "/swarm/invite" in arguments_of("publish", "--config", config('invite = "/swarm/invite"'))


def test_urls_hub_ids_and_invites_are_not_taken_for_paths(config):
    given = {"mirror": "s3://bucket/run", "base": "owner/model-1.5B", "invite": "p2psync1_" + "a" * 120}
    assert read_config(config("\n".join(f'{key} = "{value}"' for key, value in given.items()))) == given
    path = config('mirror = "bucket"\nbase = "owner/model"')
    (path.parent / "owner/model").mkdir(parents=True)
    assert read_config(path) == {"mirror": str(path.parent / "bucket"), "base": str(path.parent / "owner/model")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('max_uplaod = "1 MB/s"', "unknown key 'max_uplaod'. Did you mean 'max_upload'?"),
        ('LISTEN = "none"', "Did you mean 'listen'?"),
        ("max_upload = 50", "must be a rate"),
        ("max_upload = 50 Mbit/s", "needs straight quotes"),
        ('max_upload = "1 kbit/s"', "at least 100 kbit/s"),
        ('keep_versions = "3"', "without quotes"),
        ("keep_versions = 0", "from 1 to 1,000,000; 0 is not"),
        ('peer = ["nowhere"]', "'nowhere' is not an address"),
        ("listen = 4001", "addresses in quotes"),
        ('log_format = "xml"', '"plain", "json"'),
        ('[node]\nhome = "x"', "under no heading"),
        ('max_disk = "1 GB"\nmax-disk = "2 GB"', "sets 'max_disk' twice"),
        ("timeout = 60", "give it as --timeout"),
        ('home = ""', "must be a path"),
    ],
)
def test_a_mistake_in_the_file_is_named(config, text, cause):
    with pytest.raises(p2psync.UsageError, match=re.escape(cause)) as caught:
        read_config(path := config(text))
    assert str(path) in str(caught.value)


def test_an_error_does_not_show_a_secret(config):
    with pytest.raises(p2psync.UsageError, match="text in quotes") as caught:
        read_config(config("api_key = 271828182845"))
    assert "271828182845" not in str(caught.value)


@pytest.mark.parametrize("command", [["join", "--config"], ["inspect"]])
def test_an_invite_in_a_paths_place_is_not_quoted(nodes, command):
    invite = Invite(bytes(32), bytes(range(32))).encode()
    error = nodes.run(*command, invite, status=1)[1]
    assert "[an invite's text]" in error and invite[-30:] not in error


def test_a_bad_variable_is_named_and_a_misspelt_one_is_pointed_out(nodes, monkeypatch):
    monkeypatch.setenv("P2PSYNC_MAX_UPLOAD", "fast")
    monkeypatch.setenv("P2PSYNC_MIROR", "bucket")
    monkeypatch.setenv("P2PSYNC_METRICS_PORT", "tcp://127.0.0.1:9400")
    warning, error = nodes.run("join", "invite", "--home", "worker", status=1)[1].splitlines()
    assert "$P2PSYNC_MIROR" in warning and "Did you mean $P2PSYNC_MIRROR?" in warning
    assert "$P2PSYNC_MAX_UPLOAD must be a rate" in error


@pytest.mark.parametrize(
    ("name", "value"),
    [("LOG_FORMAT", "xml"), ("KEEP_VERSIONS", "0"), ("ROLLOUTS", "maybe"), ("PEER", "nowhere"), ("METRICS", "a b")],
)
def test_a_bad_variable_of_any_kind_is_named(arguments_of, name, value):
    with pytest.raises(p2psync.UsageError, match=rf"^\$P2PSYNC_{name}"):
        arguments_of("serve", **{f"P2PSYNC_{name}": value})


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("LOG_FORMAT", "xml", """one of "plain", "json"; 'xml' is not"""),
        ("ROLLOUTS", "maybe", "true or false, without quotes; 'maybe' is not"),
        ("KEEP_VERSIONS", "2000000", "a whole number from 1 to 1,000,000; 2000000 is not"),
    ],
)
def test_a_bad_variable_is_told_what_it_may_be(arguments_of, name, value, allowed):
    with pytest.raises(p2psync.UsageError) as caught:
        arguments_of("serve", **{f"P2PSYNC_{name}": value})
    assert str(caught.value) == f"$P2PSYNC_{name} must be {allowed}"


def test_variables_lose_the_spaces_around_them_and_may_start_at_the_users_home(arguments_of, config):
    given = {"LOG_LEVEL": "error\r", "NAME": " ", "WATCH": "~/run\n", "KEEP_DTYPE": "a*,b* , c*", "PEER": f"{A} , {B}"}
    environment = {f"P2PSYNC_{name}": value for name, value in given.items()}
    _, _, watch, form, options, *_ = arguments_of("publish", "--config", config('name = "filed"'), **environment)
    assert (watch, form.keep_dtype) == (Path.home() / "run", ["a*", "b*", "c*"])
    assert (options.log_level, options.name, options.peers) == ("error", "filed", [A, B])


def test_only_the_command_line_counts_as_typed(arguments_of, config):
    typed = arguments_of("publish", "--config", config('name = "x"'), "--mirror", "none", P2PSYNC_MAX_DISK="1GB")[-1]
    assert typed & set(SETTINGS) == {"mirror"}


def test_a_flag_that_only_has_a_settings_name_takes_neither_key_nor_variable(config, monkeypatch):
    monkeypatch.setenv("P2PSYNC_OUT", "varied")
    words = ["--config", str(config('watch = "run"\nout = "filed"'))]
    commands = get_command(app).commands
    assert commands["status"].make_context("status", [*words]).params["watch"] is False
    assert commands["key"].commands["delegate"].make_context("delegate", [*words]).params["out"] is None


@pytest.mark.parametrize("command", ["publish", "join", "serve", "doctor"])
def test_help_shows_no_secret_of_the_file(config, command):
    path = config('api_key = "hush"\ninvite = "hush"\nmirror = "https://me:hush@example.test/"')
    result = CliRunner().invoke(app, [command, "--config", str(path), "--help"])
    assert result.exit_code == 0 and "hush" not in result.output


def test_help_loads_nothing_that_only_a_running_command_needs():
    command = [sys.executable, "-X", "importtime", "-m", "p2psync", "join", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert {"msgspec", "numpy", "tomllib"}.isdisjoint(imports)


def test_every_node_option_has_a_parser_and_a_keyword():
    assert set(PARSERS) == set(FLAGS)
    for client in (p2psync.Publisher, p2psync.Subscriber):
        assert set(FLAGS) <= set(inspect.signature(client).parameters)


def test_every_flag_of_a_node_is_a_setting_or_an_order_for_one_run():
    commands = get_command(app).commands
    flags = {flag.name for name in ("publish", "join", "relay", "serve", "gateway") for flag in commands[name].params}
    assert flags - set(SETTINGS) == {"config", "checkpoints", "words", "takeover", "until", "timeout"}
    assert set(SETTINGS) <= flags


def test_the_annotated_file_and_the_manual_have_every_setting(config):
    text = re.sub(r"(?m)^# (\w+ = )", r"\1", (ROOT / "node/p2psync.toml").read_text())
    assert set(read_config(config(text))) == set(tomllib.loads(text)) == set(SETTINGS)
    manual = (ROOT / "docs/settings.md").read_text()
    assert [name for name in SETTINGS if f"`{name}`" not in manual] == []
