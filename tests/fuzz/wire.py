"""What a peer can send. The parsers may raise p2psync.Error. The swarm may raise nothing: that would end a node."""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.errors import Error
from p2psync.protocol import handshake, messages, records
from p2psync.protocol.addresses import address_at
from p2psync.protocol.call_records import Answer, Call
from p2psync.protocol.invite import Invite
from p2psync.simulator.versions import DIGEST
from p2psync.swarm import events
from p2psync.swarm.actions import Send
from tests.faults.busy import GOOD, LOGGED, NEXT, PEERS, STATES, VERSIONS, Busy, report_of

INVITE = Invite(VERSIONS.root_key, bytes(32))
ROOT_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))  # the simulator's
OBSERVED, REMOTE = (address_at(f"198.51.100.{number}", 40000) for number in (1, 2))
PUNCHED = events.Endpoints(events.Origin.PUNCHED, address_at("192.168.1.2", 40000), REMOTE, OBSERVED)
PAUSES = (0, 0.001, 0.3, 3)
BETWEEN = b"\xc1\xc1"  # no msgpack value starts so; unlike a length, it survives an insertion


def wire(data):
    """A byte that picks the swarm's state, then messages, each behind a byte that picks its sender and a pause."""
    if not data:
        return
    busy = Busy(STATES[data[0] % len(STATES)])
    for peer in PEERS:  # with a punched connection each, so that introductions and punches are within reach
        busy.neighbours[peer].endpoints.append(PUNCHED)
        busy.neighbours[peer].features = frozenset(handshake.FEATURES)
    for step in filter(None, data[1:].split(BETWEEN)):
        peer = PEERS[step[0] % len(PEERS)]
        raw = step[1:]
        message = None
        with suppress(Error):
            handshake.check_hello(raw, INVITE, "sender", "receiver")
        with suppress(Error):
            records.open_record(raw, VERSIONS.root_key)
        with suppress(Error):
            records.open_report(raw, records.swarm_id(VERSIONS.root_key))
        with suppress(Error):
            message = messages.decode_message(raw)
        if message is not None:
            if peer not in busy.neighbours:
                busy.handle(events.Connected(peer, peer, None, PUNCHED, frozenset(handshake.FEATURES)))
            busy.hear(peer, message)
        busy.wait(PAUSES[step[0] // len(PEERS) % len(PAUSES)])
    busy.wait(1)
    for action in busy.done:
        if isinstance(action, Send):  # a message that its own decoder refuses would get an honest node dropped
            messages.decode_message(messages.encode_message(action.message))


def wire_seeds():
    attempt = NEXT.seal.attempt
    held = LOGGED[-1].seal.position
    head = NEXT.seal.position
    lead = messages.PeerRecord("somebody", ["/dns/somebody/tcp/1", "/ip4/127.0.0.1/tcp/1"], 3, 1000)
    swarm = records.swarm_id(VERSIONS.root_key)
    key = Ed25519PrivateKey.from_private_bytes((1).to_bytes(32))
    piece = swarm, attempt, records.public_key_of(key), 0, 1, b"x"  # the node of `report_of(1)`
    call = records.sign(Call(b"", *piece, 1, 0, 0, b""), ROOT_KEY)
    answer = records.sign(Answer(b"", *piece), key)
    talks = [
        [messages.Reports([report_of(1)]), messages.CallData(call.raw), messages.AnswerData(answer.raw)],
        [messages.Status(head, head, head, held, head, True, 0, True, head, 1000, 3), messages.Pushing(attempt, [0])],
        [messages.Have.of(attempt, 0b111), messages.Chunk(attempt, 0, GOOD), messages.Refusal(attempt, 1, "busy")],
        [messages.Get(attempt, [0, 1], 9), messages.Get(LOGGED[0].seal.attempt, [2], 1), messages.Got(attempt, 0)],
        [messages.Get(DIGEST, [], 0), messages.Have.of(DIGEST, 6), messages.SegmentData(DIGEST, 1, held, b"x")],
        [messages.Records([NEXT.seal.raw]), messages.GetParts(attempt, 1), messages.GetSeals(records.NOTHING)],
        [messages.GetManifest(False), messages.ManifestData(LOGGED[-1].seal.raw, b"")],
        [messages.Peers(["/ip4/0.0.0.0/tcp/1"], [lead], True, True), messages.Reports([report_of(1)])],
        [messages.Profile(2, True, True, "site", True, True), messages.Introduce(PEERS[0])],
        [messages.Introduction("somebody", str(REMOTE), str(OBSERVED)), messages.NoIntroduction("somebody", True)],
        [messages.PunchMore(str(OBSERVED), [2000, 2001])],
        [messages.Ping(5), messages.Pong(100_000_000, 7), messages.Widen(4), messages.Outdated(report_of(1))],
        [
            messages.Status(head, head, head, holdings_mark=b"12345678"),
            messages.Holdings(DIGEST, b"\7", b"\3"),
            messages.GetHoldings(),
        ],
        [messages.Get(attempt, [0, 1], 9, is_errand=True), messages.Get(DIGEST, [1], 1, is_errand=True)],
        [messages.Poll(attempt), messages.Encoded(attempt, 0, None), messages.Signed(0, NEXT.parts[0].raw)],
        [messages.Prepared(attempt), messages.Abort(attempt, "why")],
    ]
    signed = [handshake.make_hello(INVITE, "sender", "receiver", b"boot"), NEXT.seal.raw, report_of(1)]
    for state in range(len(STATES)):
        for talk in [*([*map(messages.encode_message, talk)] for talk in talks), signed]:
            yield bytes([state]) + BETWEEN.join(bytes([3 * number]) + raw for number, raw in enumerate(talk))


TARGETS = {"wire": (wire, wire_seeds)}
