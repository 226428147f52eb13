"""Time and memory, and how they are printed."""

import gc
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numba
import torch

from p2psync.codec.pool import available_threads
from p2psync.system.memory import release_freed_memory


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(work: Callable[[], object], prepare: Callable[[], object] = lambda: None, budget: float = 3.0) -> float:
    """The best of up to nine runs, and at least two, in seconds. Noise only ever adds time."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 9 and sum(times) < budget):
        prepare()
        times.append(timed(work))
    return min(times)


def race(
    works: Mapping[str, Callable[[], object]], prepare: Callable[[], object], rounds: int = 15
) -> dict[str, float]:
    """The best time of each. They take turns, so that a noisy spell on a shared machine cannot favour one."""
    best = dict.fromkeys(works, float("inf"))
    for _ in range(rounds):
        for name, work in works.items():
            prepare()
            best[name] = min(best[name], timed(work))
    return best


def extra_memory(work: Callable[[], object]) -> int | None:
    """How far the resident set rises while `work` runs. None where there is no Linux /proc."""
    if not Path("/proc/self/clear_refs").exists():
        return None
    release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    work()
    return max(_status_bytes("VmHWM") - before, 0)


def release_free_memory() -> None:
    """Gives freed pages back to the system. Otherwise they would be used again, unseen by a measurement."""
    gc.collect()
    release_freed_memory()


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    flags = next((line.split() for line in lines if line.startswith("flags")), [])
    features = ", ".join(flag for flag in ("avx2", "avx512bw", "sha_ni") if flag in flags)
    versions = f"Python {platform.python_version()}, numba {numba.__version__}, torch {torch.__version__}"
    return f"{name} ({features or platform.machine()}), {available_threads()} cores; {versions}"


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, with each row printed as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.01 else 2}f} ms"
