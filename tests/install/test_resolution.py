"""Platforms that cannot be run here: whether the dependencies resolve, and what has to be compiled."""

import tomllib

import pytest

from tests.install.environments import CHECKOUT, EXTRAS, PROJECT, PYTHONS, UV, attempt, lower_bounds, uv

pytestmark = pytest.mark.slow

GPU_HOST = "x86_64-manylinux_2_35"
PURE_PYTHON = {"python-baseconv", "varint"}  # they have no wheel, and need no compiler


def resolve(platform, python, *options):
    return attempt(
        *(UV, "pip", "compile", CHECKOUT / "pyproject.toml", "--format", "pylock.toml"),
        *("--python-platform", platform, "--python-version", python, *options),
        MACOSX_DEPLOYMENT_TARGET="14.0",
    )


def to_compile(platform, python, *options):
    result = resolve(platform, python, *options)
    assert result.returncode == 0, result.stderr
    packages = tomllib.loads(result.stdout)["packages"]
    return {package["name"] for package in packages if not package.get("wheels")} - PURE_PYTHON


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"])
def test_only_fastecdsa_is_compiled(platform, python):
    has_wheel = "darwin" in platform and python in ("3.11", "3.12")
    extras = [f"--extra={extra}" for extra in EXTRAS]
    assert to_compile(platform, python, *extras) == (set() if has_wheel else {"fastecdsa"})


@pytest.mark.parametrize("python", PYTHONS)
def test_windows_needs_no_compiler_to_get_as_far_as_the_advice(python):
    assert to_compile("x86_64-pc-windows-msvc", python) == set()


@pytest.mark.parametrize("engine", ["vllm", "sglang", "verl"])
@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_an_engine_resolves_beside_p2psync_at_both_ends_of_its_range(tmp_path, engine, end):
    """They need a GPU to run. The newest that p2psync accepts must be the newest that installs."""
    oldest = lower_bounds(PROJECT["optional-dependencies"][engine])[engine]
    (tmp_path / "alone.txt").write_text(engine)
    alone = uv("pip", "compile", tmp_path / "alone.txt", "--python-platform", GPU_HOST, "--python-version", PYTHONS[1])
    newest = next(line for line in alone.splitlines() if line.startswith(f"{engine}=="))
    (tmp_path / "pin.txt").write_text(newest if end == "newest" else f"{engine}=={oldest}")
    options = f"--extra={engine}", "--constraints", tmp_path / "pin.txt"
    result = resolve(GPU_HOST, PYTHONS[1], *options)
    assert result.returncode == 0, result.stderr


def test_intel_macs_have_no_torch():
    result = resolve("x86_64-apple-darwin", PYTHONS[0])
    assert result.returncode != 0 and "torch" in result.stderr and "no wheels" in result.stderr


def test_python_3_14_would_compile_more():
    assert to_compile("x86_64-manylinux_2_28", "3.14") == {"coincurve", "fastecdsa", "miniupnpc"}
