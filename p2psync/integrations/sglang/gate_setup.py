"""The keys and commands that `serve` shares with the gate, and the files that make SGLang load the gate."""

import os
import secrets
from enum import StrEnum
from pathlib import Path

import msgspec

KEYS_VARIABLE = "P2PSYNC_SGLANG_KEYS"
GATE_PATH = "/p2psync/gate/"
PLUGIN_GROUP = "sglang.srt.plugins"

_PLUGIN = "p2psync"


class GateCommand(StrEnum):
    """What `serve` can tell the gate. Each but HOLD also ends a hold."""

    OPEN = "open"
    CLOSE = "close"  # users get 503
    HOLD = "hold"  # new requests wait, so that SGLang can become idle
    RELEASE = "release"


class UserKeys(msgspec.Struct, frozen=True):
    """The API keys that the user has set, which the gate checks."""

    keys: list[str]  # any one will do, and with none the ordinary routes are open
    admin_key: str | None  # with none, only `serve` can call the admin routes


class GateSetup:
    """The keys of one start of SGLang: the users', and the two secrets that SGLang takes for its own keys.

    `SglangEngine` makes one, and calls `prepare` before it starts SGLang.
    """

    def __init__(self, users: UserKeys) -> None:
        self._users = users
        self.secret = f"p2psync-{secrets.token_hex(16)}"
        self.admin_secret = f"p2psync-{secrets.token_hex(16)}"

    def prepare(self, folder: Path) -> tuple[list[str], dict[str, str]]:
        """Writes a new folder for SGLang to read. Returns the flags and the environment that make it do so."""
        folder.mkdir(mode=0o700)
        # In a file, because every user of the host can read a command line. JSON is also YAML.
        config = folder / "keys.yaml"
        config.write_bytes(msgspec.json.encode({"api-key": self.secret, "admin-api-key": self.admin_secret}))
        # SGLang finds plugins in packages' metadata. This one is on the path of no other SGLang.
        metadata = folder / "p2psync_gate-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: p2psync-gate\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text(f"[{PLUGIN_GROUP}]\n{_PLUGIN} = {__package__}.gate:install\n")
        environment = {
            KEYS_VARIABLE: msgspec.json.encode(self._users).decode(),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)])),
        }
        if allowed := os.environ.get("SGLANG_PLUGINS"):
            environment["SGLANG_PLUGINS"] = f"{allowed},{_PLUGIN}"
        return ["--config", str(config)], environment
