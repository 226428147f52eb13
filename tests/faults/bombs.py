"""`python -m tests.faults.bombs FOLDER`: gives each file to the parser that its suffix names, with little memory.

Prints each one's outcome, as JSON.
"""

import io
import json
import resource
import sys
from pathlib import Path

import psutil

from p2psync.cli.handlers.inspect import run_inspect
from p2psync.codec import dense
from p2psync.codec.frames import read_frame
from p2psync.codec.manifest import Manifest
from p2psync.codec.packing import unpack_untyped
from p2psync.codec.table import Table
from p2psync.errors import Error

SPARE_BYTES = 200 << 20  # a table may unpack to 64 MiB
CPU_SECONDS = 30  # only ends a run that has already failed


def frame(path):
    data = path.read_bytes()
    dense.decode(read_frame(io.BytesIO(data), len(data)).payload, 1 << 20)


PARSERS = {
    ".table": lambda path: f"{Table.from_compressed(path.read_bytes()).segments[-1].start:,}",
    ".manifest": lambda path: Manifest.decode(path.read_bytes(), bytes(32)),
    ".message": lambda path: unpack_untyped(path.read_bytes(), "a message"),
    ".patch": lambda path: run_inspect(path, as_json=False),
    ".frame": frame,
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    outcomes = {}
    for path in Path(sys.argv[1]).iterdir():
        try:
            outcomes[path.name] = f"accepted: {PARSERS[path.suffix](path)}"
        except (Error, MemoryError) as error:
            outcomes[path.name] = repr(error)
    print(json.dumps(outcomes))
