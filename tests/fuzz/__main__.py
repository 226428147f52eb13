"""`python -m tests.fuzz TARGET SECONDS`: atheris on a parser, with every kernel access checked. See `make fuzz`."""

import importlib
import os
import sys
from pathlib import Path

name, seconds = sys.argv[1:3]
folder = Path("build", "fuzz", name).absolute()
folder.mkdir(parents=True, exist_ok=True)
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(folder.with_name("kernels"))  # the usual cache holds unchecked code

import atheris  # noqa: E402

# numba cannot compile instrumented bytecode, so the modules with kernels give no coverage to steer by.
CHECKOUT = Path(__file__).parents[2]
KERNELS = [
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts)
    for path in CHECKOUT.glob("p2psync/**/*.py")
    if b"from p2psync.codec.jit import" in path.read_bytes()
]
with atheris.instrument_imports(include=["p2psync"], exclude=KERNELS):
    # The module named after the target comes first, so that usually no other is loaded. sample.py is a script.
    modules = [path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem != "sample"]
    targets = {}
    for module in sorted(modules, key=lambda module: (module != name, module not in ("targets", "typed"), module)):
        targets |= getattr(importlib.import_module(f"tests.fuzz.{module}"), "TARGETS", {})
        if name in targets:
            break
    else:
        sys.exit(f"there is no target {name!r}: there are {', '.join(sorted(targets))}")

target, seeds = targets[name]
for number, seed in enumerate(seeds()):
    target(seed)  # compiles the kernels before the clock starts
    (folder / f"seed-{number}").write_bytes(seed)
limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1500", f"-artifact_prefix={folder}-"]
# With no coverage from the kernels, libFuzzer would drop or shrink the very seeds that reach deep into them.
atheris.Setup([sys.argv[0], str(folder), "-keep_seed=1", "-reduce_inputs=0", *limits], target)
atheris.Fuzz()
