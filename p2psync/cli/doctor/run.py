"""Running every check that applies, and showing the result."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import msgspec

from p2psync.cli.doctor.check import Check
from p2psync.cli.doctor.home_checks import ask_node, check_home
from p2psync.cli.doctor.network_checks import MAX_DIALS, check_dials, check_mirror, dial
from p2psync.cli.ui import output
from p2psync.codec.pool import available_threads
from p2psync.errors import Error, HomeError
from p2psync.ipc.status import NodeStatus
from p2psync.node.membership import accept_invite
from p2psync.options.invite_files import read_invite
from p2psync.options.peer_lists import split_addresses
from p2psync.protocol.addresses import Address, parse_dialable
from p2psync.protocol.invite import Invite
from p2psync.store.disk.audit import Audit, audit
from p2psync.store.home.home import Home
from p2psync.store.home.keys import key_in


def run_doctor(
    given_invite: str | None, path: Path, peers: list[str], mirror: str | None, as_json: bool, threads: int | None
) -> bool:
    """Prints the checks, and returns whether all is well."""
    home = Home(path)
    given_peers = list(map(parse_dialable, split_addresses(peers)))
    given = None if given_invite is None else read_invite(given_invite)
    if os.path.isdir(home.path) and os.listdir(home.path):
        with output.bar("Checking the weights", is_hidden=as_json) as progress:
            found = audit(home, threads or available_threads(), lambda *done: progress.set("Checking", *done))
        status, of_node = ask_node(home) if found.small_files_parse else (None, [])
        checks = [*check_home(home, found, status), *of_node]
    elif given is None:
        raise HomeError(f"{home} is not a p2psync home: name one with --home, or give an invite to try")
    else:
        found = Audit()
        status = None
        checks = [Check("note", "home", f"there is none at {home} yet")]
    invite = given or _own_invite(home)
    dials = []
    if invite is None:
        advice = "A home keeps its invite once a peer has accepted it. Give it: p2psync doctor INVITE"
        message = "the home has none, so no peer can be dialled"
        checks.append(Check("problem" if status is None else "note", "invite", message, advice))
    else:
        if found.small_files_parse:
            checks += _check_invite(home, invite)
        with output.bar("Dialling", is_hidden=as_json):
            dials = dial(invite, _addresses(home, invite, given_peers, status))
            of_mirror = [] if mirror is None else [check_mirror(mirror, invite)]
        has_mirror = any(check.state == "ok" for check in of_mirror) or bool(status and status.mirror)
        named = {*given_peers, *invite.addresses}
        checks += [*check_dials(dials, named, status, has_mirror or key_in(home) is not None), *of_mirror]
    is_well = all(check.state != "problem" for check in checks)
    if as_json:
        held = {"version": found.position.version if found.position else 0, "root": found.root and found.root.hex()}
        lists = {"checks": list(map(asdict, checks)), "dials": msgspec.to_builtins(dials)}
        print(json.dumps({"ok": is_well} | held | lists))
    else:
        _show(checks)
    return is_well


def _own_invite(home: Home) -> Invite | None:
    with suppress(Error):  # the audit has said what is wrong with it
        return home.invite()
    return None


def _check_invite(home: Home, invite: Invite) -> Iterator[Check]:
    try:
        accept_invite(home, invite.encode())
    except Error as error:
        yield Check("problem", "invite", str(error))
    if key_in(home) is not None and invite.addresses and all(address.is_loopback for address in invite.addresses):
        advice = "For other hosts, start the trainer with another --listen, or with --announce HOST:PORT"
        yield Check("note", "invite", "its addresses only work on this host", advice)


def _addresses(home: Home, invite: Invite, given: list[Address], status: NodeStatus | None) -> list[Address]:
    """The addresses that a node would dial. Of two that differ only in the peer id, the first is kept.

    A neighbour that the running node did not need to dial may well be behind NAT, and is none the worse for it.
    """
    undialled = {it.address for it in status.peers if it.connected_by in ("accepted", "punched")} if status else set()
    remembered = [address for address in home.peers() if str(address) not in undialled]
    by_place: dict[Address, Address] = {}
    for address in (*given, *invite.addresses, *remembered):
        by_place.setdefault(address.without_peer(), address)
    return list(by_place.values())[:MAX_DIALS]


def _show(checks: list[Check]) -> None:
    for check in checks:
        state = check.state.upper() if check.state == "problem" else check.state
        output.say(f"{state:8}{check.subject:8}{check.message}")
        if check.advice is not None:
            output.say(f"{'':16}{check.advice}")
