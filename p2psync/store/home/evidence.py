"""The seals that a restart must not forget: those that show a later term, a fork, or that the weights are revoked."""

import logging
from collections.abc import Iterable

from p2psync.codec.packing import pack, unpack
from p2psync.errors import FormatError
from p2psync.protocol.records import Seal, open_seal
from p2psync.store.home.home import Home
from p2psync.system.files import write_whole

logger = logging.getLogger(__name__)

_NAME = "evidence"


def load_evidence(home: Home, root_key: bytes) -> list[Seal]:
    try:
        return [open_seal(raw, root_key) for raw in unpack((home / _NAME).read_bytes(), list[bytes], "it")]
    except FileNotFoundError:
        return []
    except (FormatError, OSError) as error:
        logger.warning("%s is damaged, and peers will tell what it held: %s", home / _NAME, error)
        return []


def save_evidence(home: Home, seals: Iterable[Seal]) -> None:
    try:
        write_whole(home / _NAME, pack([seal.raw for seal in seals]))
    except OSError as error:
        logger.warning("%s cannot be written: %s", home / _NAME, error.strerror)
