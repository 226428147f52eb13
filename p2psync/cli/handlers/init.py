"""`init`: making a swarm and its invite, without starting a node."""

from pathlib import Path

from p2psync.cli.ui.output import say
from p2psync.errors import HomeError
from p2psync.protocol.addresses import parse_dialable
from p2psync.store.home.home import Home
from p2psync.system.listening import DEFAULT_PORT, address_of, dialable, open_everywhere


def make_swarm(path: Path, addresses: list[str]) -> None:
    home = Home(path)
    chosen = list(map(parse_dialable, addresses))
    home.lock()
    if home.invite() is not None:
        raise HomeError(f"{home} already belongs to a swarm: 'p2psync invite' prints its invite")
    if chosen:
        carried = chosen
        home.save_addresses("addresses", chosen)
    else:
        listeners = open_everywhere(DEFAULT_PORT)
        carried = dialable(map(address_of, listeners))
        for listener in listeners:
            listener.close()
    home.save_port(carried[0].port)
    invite, _ = home.own_swarm()
    home.save_invite(invite.with_addresses(carried))
    say(f"Made a swarm at {', '.join(map(str, carried))}")
    say(f"Its invite is {home / 'invite'}. Keep it secret: whoever has it can read the weights.")
