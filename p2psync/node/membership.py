"""Finds the swarm that a node belongs to, from its home and its settings, and the key with which a trainer signs."""

from pathlib import Path

from p2psync.errors import InviteError, ReplacedError, UsageError
from p2psync.options.node_settings import TrainerSettings
from p2psync.protocol.credentials import Credentials
from p2psync.protocol.invite import Invite
from p2psync.store.home.home import Home
from p2psync.store.home.keys import TRAINER_KEY, key_in, read_credentials


def accept_invite(home: Home, text: str) -> Invite:
    """Decodes an invite. Raises if the home belongs to another swarm, or already has a newer secret."""
    invite = Invite.decode(text)
    own = home.invite()
    home.check_swarm(invite)
    if own is not None and own.secret_generation > invite.secret_generation:
        raise InviteError(f"this invite is out of date: its secret was rotated, and {home / 'invite'} is the new one")
    return invite


def trainers_swarm(home: Home, settings: TrainerSettings) -> tuple[Invite, Credentials]:
    """Returns the trainer's invite and signing key. In a new home, with no invite given, it creates a swarm."""
    invite = home.invite() if settings.invite is None else accept_invite(home, settings.invite)
    path = key_in(home) if settings.key is None else Path(settings.key)
    if invite is None:
        if settings.takeover or settings.key is not None or (home / TRAINER_KEY).exists():
            raise UsageError(f"{home} belongs to no swarm yet: give the invite of the one to publish to")
        invite, root = home.own_swarm()
        return invite, Credentials(root)
    if path is None:
        raise home.cannot_publish()
    credentials = read_credentials(path, invite.root_key)
    newest = home.position("granted").generation
    if credentials.generation < newest:  # or a start command that still names the old key would keep it valid
        raise ReplacedError(f"{path} has been replaced: use the key of generation {newest}, which was made in {home}")
    return invite, credentials
