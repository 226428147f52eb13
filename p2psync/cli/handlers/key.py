"""`key delegate`, `key replace` and `key rotate-secret`."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from p2psync.cli.handlers.invite import invite_in
from p2psync.cli.ui.output import say
from p2psync.errors import HomeError, UsageError
from p2psync.protocol.invite import Invite
from p2psync.protocol.records import Position, public_key_of
from p2psync.store.home.evidence import load_evidence
from p2psync.store.home.home import Home
from p2psync.store.home.keys import ROOT_KEY, TRAINER_KEY, read_credentials, read_key_file, write_trainer_key


def make_trainer_key(path: Path, root_file: Path | None, out: Path | None, wanted: int | None, replaces: bool) -> None:
    """Writes a key of the `wanted` generation, or of the next. Only with `replaces` may it shut out an earlier one."""
    home = Home(path)
    invite = invite_in(home)
    root_file = root_file or home / ROOT_KEY
    if not root_file.exists():
        raise HomeError(f"there is no root key at {root_file}: name the swarm's with --root-key")
    root, _ = read_key_file(root_file)
    if public_key_of(root) != invite.root_key:
        raise HomeError(f"{root_file} is not the root key of the swarm in {home}")
    if out is None:
        home.lock()  # a trainer that ran on would go on signing with the key that is to be shut out
    elif out.exists():
        raise UsageError(f"{out} exists, and may be a key that is still needed: name a new file")
    newest = _newest_generation(home, invite)
    if newest and not replaces:
        raise UsageError(f"the swarm has a trainer key, of generation {newest}: 'p2psync key replace' shuts it out")
    if wanted is not None and wanted <= newest:
        raise UsageError(f"--generation must be above {newest}, which the swarm has had")
    generation = wanted or newest + 1
    target = out or home / TRAINER_KEY
    write_trainer_key(target, root, generation)
    home.save_position("granted", Position(generation, 0, 0))
    say(f"Wrote a trainer key of generation {generation} to {target}")
    say("Nodes refuse every older key once a trainer has published with this one.")
    if root_file == home / ROOT_KEY and out is None:
        say(f"The trainer no longer needs {root_file}: move it off this host, and keep it for 'key replace'.")


def rotate_secret(path: Path) -> None:
    home = Home(path)
    invite = invite_in(home)
    home.lock()
    home.save_invite(replace(invite, secret=secrets.token_bytes(32), secret_generation=invite.secret_generation + 1))
    say(f"{home / 'invite'} has a new secret.")
    say("Start the trainer, and restart each node that is to stay with this invite. They keep their homes.")
    say("Replace any copy of the invite that you keep for a takeover.")


def _newest_generation(home: Home, invite: Invite) -> int:
    positions = [seal.position for seal in load_evidence(home, invite.root_key)]
    known = [position.generation for position in (*positions, home.position("granted"), home.position("reserved"))]
    with suppress(HomeError):  # a key that is missing or damaged is one reason to replace it
        known.append(read_credentials(home / TRAINER_KEY, invite.root_key).generation)
    return max(known)
