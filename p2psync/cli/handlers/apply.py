"""`apply`: writing the checkpoint that a patch file leads to."""

from pathlib import Path

from p2psync.checkpoint.writer import writing_checkpoint
from p2psync.cli.ui.output import bar, complain, say
from p2psync.client.checkpoints import open_checkpoint
from p2psync.codec.patchfile import PatchReader
from p2psync.codec.pool import available_threads
from p2psync.errors import FormatError


def run_apply(old: str, patch: Path, output: Path, threads: int | None) -> None:
    before = open_checkpoint(old)
    with patch.open("rb") as file:
        try:
            reader = PatchReader(file)
        except FormatError as error:
            raise FormatError(f"{patch}: {error}") from error
        table = reader.table_made_from(before)
        with writing_checkpoint(output, table) as sink, bar("Applying", table.size) as progress:
            reader.replay(before, threads or available_threads(), sink=sink, progress=progress.advance)
    if reader.table.files and not (output.is_dir() and table.files):
        complain("the side files, such as the config, were left out: they need a folder as both OLD and NEW")
    say(f"Wrote {output}, and verified it against the patch")
