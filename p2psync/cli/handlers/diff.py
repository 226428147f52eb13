"""`diff`: writing the patch file from one checkpoint to another."""

from pathlib import Path

from p2psync.cli.ui.output import bar, say, size
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.patchfile import MAGIC, write_patch
from p2psync.codec.pool import available_threads
from p2psync.errors import CheckpointError
from p2psync.system.files import replacing


def run_diff(old: str, new: str, output: Path, threads: int | None) -> None:
    before = open_checkpoint(old)
    after = open_checkpoint(new)
    if output.exists() and not _is_patch_or_empty(output):
        raise CheckpointError(f"{output} exists and is not a patch: remove it, or write somewhere else")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output, 0o666) as file, bar("Comparing", after.table.size) as progress:
            write_patch(before, after, file, threads or available_threads(), progress=progress.advance)
    except OSError as error:
        raise CheckpointError(f"{output} cannot be written: {error.strerror}") from error
    say(f"Wrote {output}: {size(output.stat().st_size)}, for {size(after.table.size)} of weights")


def _is_patch_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")
