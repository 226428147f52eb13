"""The tokenizer and the config of the trainer's version, for the gateway's own answers."""

import asyncio
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from p2psync.checkpoint.side_files import write_side_files
from p2psync.errors import NotReadyError
from p2psync.integrations.generation.tokenizer import load_tokenizer
from p2psync.ipc.connection import NodeGoneError, NodeSilentError, open_reply
from p2psync.ipc.framing import LENGTH_PREFIX, framed
from p2psync.ipc.requests import GetSideFiles, SideFiles
from p2psync.ipc.socket_path import socket_path
from p2psync.store.home.home import Home
from p2psync.tensors.huggingface.config_json import CONFIG, parse_config

_PATIENCE_SECONDS = 600.0  # the node reads new files only once it has sealed the version that it is working on


class ServedFiles:
    """Keeps the side files that the trainer's node last gave, and asks again for a later version. One loop uses it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = asyncio.Lock()
        self._version = 0
        self._digest = b""
        self._files: dict[str, bytes] = {}
        self._tokenizers: dict[bytes, Any] = {}  # of the current digest, once one has been needed

    async def refresh(self) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):  # Python 3.11's `wait_for` can swallow a cancellation
                answer = await self._ask()
        except TimeoutError:
            raise NodeSilentError(self._home) from None
        except (OSError, EOFError) as error:
            raise NodeGoneError(self._home) from error
        self._version = answer.version
        self._digest = answer.digest
        self._files = self._files if answer.files is None else answer.files

    async def tokenizer(self, version: int) -> Any:
        async with self._lock:
            await self._catch_up(version)
            if not self._version:
                raise NotReadyError("the trainer has published no version yet")
            if self._digest not in self._tokenizers:
                self._tokenizers = {self._digest: await asyncio.to_thread(_tokenizer_in, self._files)}
            return next(iter(self._tokenizers.values()))

    async def context(self, version: int) -> int | None:
        """Returns the context that the model's config states."""
        async with self._lock:
            await self._catch_up(version)
        config = parse_config(self._files.get(CONFIG))
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        return text.get("max_position_embeddings") or text.get("n_positions")

    async def _ask(self) -> SideFiles:
        reader, writer = await asyncio.open_unix_connection(socket_path(self._home))
        with closing(writer):
            writer.write(framed(GetSideFiles(self._digest)))
            (length,) = LENGTH_PREFIX.unpack(await reader.readexactly(LENGTH_PREFIX.size))
            return open_reply(await reader.readexactly(length), SideFiles)

    async def _catch_up(self, version: int) -> None:
        if version > self._version or not self._version:
            await self.refresh()


def _tokenizer_in(files: dict[str, bytes]) -> Any:
    with TemporaryDirectory(prefix="p2psync-gateway-") as temporary:
        write_side_files(Path(temporary), files)
        return load_tokenizer(Path(temporary))
