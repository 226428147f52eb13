"""Each way to install, on each Python, at both ends of the dependencies' ranges."""

import sys

import pytest
from safetensors.torch import load_file, save_file

import p2psync
from tests.install.environments import (
    CHECKOUT,
    EXTRAS,
    PROJECT,
    PYTHONS,
    Environment,
    attempt,
    lower_bounds,
    run,
    start,
)
from tests.support.processes import LOOPBACK, eventually
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.slow

PINS = CHECKOUT / "requirements-dev.txt"
# Whatever meets a dependency most closely: kernels, formats, torch, libp2p and the command line.
CORE_TESTS = [
    "tests/protocol/test_vectors.py",
    "tests/codec/test_codec.py",
    "tests/checkpoint/test_checkpoints.py",
    "tests/node/net/test_channel_host.py",
    "tests/node/monitoring",
    "--ignore=tests/node/monitoring/test_operating.py",  # it imports tools that these environments lack
    "tests/cli/test_commands.py",
    "tests/cli/test_settings.py",
    "tests/cli/test_profile.py",
]
CORE_TESTS += ["-k", "not demo and not example and not every_flag"]
EXTRA_TESTS = ["tests/integrations/builtin/test_http.py", "tests/integrations/builtin/test_engine.py"]
EXTRA_TESTS += ["tests/integrations/models/test_names.py", "tests/integrations/models/test_quantised.py"]
EXTRA_TESTS += ["tests/integrations/trl/test_callback_and_transfer.py", "tests/integrations/trl/test_on_policy.py"]
EXTRA_TESTS += ["tests/integrations/trl/test_async_grpo.py", "tests/integrations/gateway/test_with_a_model.py"]


def pinned(*names):
    return [line for line in PINS.read_text().splitlines() if line.partition("==")[0] in names]


TEST_TOOLS = pinned("hypothesis", "pytest", "pytest-timeout", "safetensors")


def assert_syncs(environment, folder):
    """The main job, through the installed command: a checkpoint, then a patch."""
    weights = Run()
    for version, state in ((1, weights.state()), (2, weights.step())):
        save_file(state, folder / f"{version}.safetensors")
    publish = [environment.p2psync, "publish", "--home", "trainer"]
    join = [environment.p2psync, "join", "trainer/invite", "--home", "worker", "--listen", LOOPBACK, "--out", "out"]
    with start(*publish, "--listen", LOOPBACK, "1.safetensors", cwd=folder) as trainer:
        try:
            eventually(lambda: (folder / "trainer/invite").exists() or trainer.poll() is not None)
            for version in (1, 2):
                if version > 1:
                    run(*publish, f"{version}.safetensors", cwd=folder)
                run(*join, "--until", version, "--timeout", 300, cwd=folder)
                received = load_file(folder / "out/current/model.safetensors")
                assert_same(received, load_file(folder / f"{version}.safetensors"))
        finally:
            trainer.terminate()
    assert trainer.returncode == 0


def assert_passes(environment, suite, *arguments):
    print(run(environment.python, "-m", "pytest", "-q", "--timeout=600", *arguments, cwd=suite).splitlines()[-1])


def assert_at_lower_bounds(environment, requirements):
    bounds = lower_bounds(requirements)
    installed = environment.versions()
    assert {name: installed[name] for name in bounds} == bounds


def test_the_sdist_on_the_oldest_python_and_the_lowest_versions(sdist, suite, tmp_path):
    environment = Environment("lowest", PYTHONS[0])
    environment.install(sdist, "lowest-direct", tools=TEST_TOOLS)
    assert_at_lower_bounds(environment, PROJECT["dependencies"])
    assert_syncs(environment, tmp_path)
    assert_draws(environment, tmp_path)
    assert_passes(environment, suite, *CORE_TESTS)


def test_the_lowest_versions_of_the_extras(wheel, suite):
    environment = Environment("lowest-extras", PYTHONS[0])
    old_arrow = "pyarrow>=21"  # newer ones need NumPy 2, and do not say so
    environment.install(wheel, "lowest-direct", EXTRAS, [*TEST_TOOLS, *pinned("openai"), old_arrow])
    assert_at_lower_bounds(environment, [line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra]])
    # That Transformers cannot itself load quantised experts or towers, nor generate with OLMo Hybrid's cache.
    its_own_limits = "not (transformers_loads_it or loads_in_transformers or (updated_in_place and OlmoHybrid))"
    its_own_limits += " and not a_tokenizers_own_template"  # its tokenizers have no response template
    assert_passes(environment, suite, "-m", "not slow", "-k", its_own_limits, *EXTRA_TESTS)


def test_the_newest_versions_of_the_extras(wheel, suite):
    environment = Environment("newest-extras", PYTHONS[-1])
    environment.install(wheel, "highest", EXTRAS, TEST_TOOLS + pinned("openai"))
    assert_passes(environment, suite, "-m", "not slow", *EXTRA_TESTS)


def test_the_wheel_on_the_newest_python_and_the_newest_versions(wheel, suite, tmp_path):
    environment = Environment("newest", PYTHONS[-1])
    environment.install(wheel, "highest", tools=TEST_TOOLS)
    assert_syncs(environment, tmp_path)
    assert_draws(environment, tmp_path)
    assert_passes(environment, suite, *CORE_TESTS)


@pytest.mark.parametrize("python", PYTHONS[1:-1])
def test_the_wheel_on_the_pythons_between(wheel, python, tmp_path):
    environment = Environment(f"python-{python}", python)
    environment.install(wheel, "highest")
    assert_syncs(environment, tmp_path)


def assert_draws(environment, folder):
    run(environment.p2psync, "simulate", "small", "--plot", "plot.png", cwd=folder)
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def from_git():
    """The last commit, by pip, with no extras and no test tools."""
    environment = Environment("git", PYTHONS[0])
    pip = [environment.python, "-m", "pip", "--quiet"]
    run(*pip, "uninstall", "--yes", "p2psync")
    run(*pip, "install", "--no-compile", "--constraint", PINS, f"git+{CHECKOUT.as_uri()}")
    return environment


def test_a_git_url(from_git, tmp_path):
    assert_syncs(from_git, tmp_path)
    assert "Every node was identical to the trainer" in run(from_git.p2psync, "demo", "--tiny", cwd=tmp_path)


def test_a_missing_extra_is_installed_from_the_folder(from_git, tmp_path):
    result = attempt(from_git.python, "-c", "import p2psync.integrations.trl", cwd=tmp_path)
    assert "MissingExtraError" in result.stderr and "pip install '.[trl]'" in result.stderr


def test_a_users_mypy_sees_the_public_names(from_git, tmp_path):
    program = f"""import p2psync
from p2psync import {", ".join(p2psync.__all__)}
with Publisher("home") as publisher:
    wrong: str = publisher.publish("checkpoint")
p2psync.Publishr
"""
    (tmp_path / "user.py").write_text(program)
    result = attempt(
        *(sys.executable, "-m", "mypy", "--strict", "--python-executable", from_git.python),
        *("--cache-dir", from_git.folder / "mypy-cache", "user.py"),
        cwd=tmp_path,
    )
    errors = [(line.split(":")[1], line.split()[-1]) for line in result.stdout.splitlines() if ": error:" in line]
    assert errors == [("4", "[assignment]"), ("5", "[attr-defined]")], result.stdout + result.stderr
