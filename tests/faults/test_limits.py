"""What one neighbour can make the protocol do. All times here are virtual."""

import tracemalloc

import pytest
from msgspec.structs import replace

from p2psync.errors import FormatError
from p2psync.protocol import messages, records
from p2psync.protocol.records import MAX_CHUNKS, NOTHING
from p2psync.protocol.untrusted import as_line
from p2psync.simulator.versions import DIGEST
from p2psync.swarm import actions, events
from p2psync.swarm.peers import address_book, bans, mesh
from p2psync.swarm.rpc import reports
from tests.faults.busy import GOOD, LOGGED, NEXT, Busy, report_of
from tests.fuzz.wire import wire, wire_seeds

ATTEMPT = NEXT.seal.attempt
OLD = LOGGED[0].seal.attempt


def test_a_flood_of_messages_gets_a_ban_and_a_steady_stream_does_not():
    busy = Busy()
    for _ in range(40):
        busy.hear("honest", messages.Pushing(OLD, [0] * 1000))
        busy.now += 0.6
    for _ in range(40):
        busy.hear("faulty", messages.Pushing(OLD, [0] * 1000))
    assert [(it.peer, it.reason) for it in busy.take(actions.Disconnect)] == [
        ("faulty", "banned: it sends a flood of messages")
    ]


@pytest.mark.parametrize(
    ("question", "answer", "asked", "most"),
    [
        (messages.GetSeals(NOTHING), messages.Records, 15_000, (8 << 20) // (3 * len(LOGGED[0].seal.raw)) + 1),
        (messages.GetParts(ATTEMPT, 0), messages.Records, 3000, (8 << 20) // sum(len(it.raw) for it in NEXT.parts)),
        (messages.GetParts(OLD, 0), actions.ServeParts, 2000, 1200),
        (messages.GetManifest(False), actions.ServeManifest, 100, 8),
        (messages.Widen(16), actions.Dial, 10, 80),
    ],
    ids=["seals", "parts", "logged parts", "manifests", "connections"],
)
def test_small_questions_get_only_so_many_large_answers(question, answer, asked, most):
    busy = Busy()
    busy.take(answer)
    for _ in range(asked):
        busy.hear("faulty", question)
        busy.now += 2.5 * (answer is actions.Dial)
    assert 0 < len(busy.take(answer)) <= most
    busy.hear("honest", question)
    assert busy.take(answer)


@pytest.mark.parametrize(("state", "key"), [("following", ATTEMPT), ("seeding", ATTEMPT), ("assembling", DIGEST)])
def test_a_claim_far_out_of_range_makes_no_large_number(state, key):
    busy = Busy(state)
    tracemalloc.start()
    busy.hear("faulty", messages.Have(key, MAX_CHUNKS, b"\xff"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < MAX_CHUNKS / 8 / 4


def test_a_neighbour_that_keeps_changing_its_route_floods_nobody_else():
    busy = Busy()
    for number in range(1000):
        busy.hear("faulty", replace(busy.neighbours["faulty"].status, hops=number % 2))
    assert len(busy.take(messages.Status, "honest")) < 70


def test_promises_that_keep_lapsing_are_no_longer_believed():
    busy = Busy()
    everything = messages.Pushing(ATTEMPT, list(range(NEXT.parts[-1].chunks.stop)))
    faulty = busy.neighbours["faulty"]
    busy.hear("faulty", replace(faulty.status, hops=0))
    busy.hear("faulty", everything)
    assert len(faulty.chunks.pending) == len(everything.indexes)
    busy.keep_talking(5)
    busy.hear("faulty", everything)
    assert not faulty.chunks.pending


def test_repeats_of_a_good_chunk_do_not_excuse_bad_ones():
    busy = Busy()
    for index in range(1, 8):
        for chunk in [messages.Chunk(ATTEMPT, 0, GOOD)] * 4 + [messages.Chunk(ATTEMPT, index, b"bad")]:
            busy.hear("faulty", chunk)
    assert "faulty" not in busy.neighbours


def test_segments_of_an_unsealed_version_take_no_place_from_real_ones():
    busy = Busy("assembling")
    busy.keep_talking(0.25)
    for _ in range(200):
        for _, index in list(busy.neighbours["faulty"].segments.pending):
            busy.hear("faulty", messages.SegmentData(DIGEST, index, records.Position(0, 0, 99), b"x"))
    assert busy.swarm._segments.free_slots() > 100


def test_a_pong_that_answers_no_ping_is_not_a_measurement():
    busy = Busy()
    (ping,) = busy.take(messages.Ping, "faulty")
    round_trip = busy.neighbours["faulty"].round_trip
    busy.hear("faulty", messages.Pong(ping.clock - 50_000_000, 0))
    assert not round_trip.is_measured
    busy.hear("faulty", messages.Pong(ping.clock, 0))
    assert round_trip.is_measured


@pytest.mark.parametrize(("distinct", "least"), [(4, 0.5), (MAX_CHUNKS, 0.01)], ids=["the same", "ever new ones"])
def test_a_neighbour_that_claims_the_greatest_need_starves_nobody(distinct, least):
    busy = Busy()
    served = []
    busy.swarm._state.upload_limit.rate = 2 << 20
    for _ in range(15):
        busy.handle(events.Connected("faulty", "faulty", None))
    for turn in range(600):
        busy.hear("faulty", messages.Get(OLD, [(4 * turn + it) % distinct for it in range(4)], MAX_CHUNKS))
        busy.hear("honest", messages.Get(OLD, [turn], 10, holders=4))
        busy.swarm._state.upload_limit.spend(1 << 15, busy.now)
        busy.wait(0.05)
        for piece in busy.take(actions.ServePiece):
            served.append(piece.peer)
            busy.handle(events.Sent(piece.peer, piece.key, piece.index, 1 << 16))
            busy.hear(piece.peer, messages.Got(piece.key, piece.index))
        busy.leaving.clear()
    assert served[100:].count("honest") > least * len(served[100:]) > 0


def test_a_neighbour_that_confirms_nothing_gets_one_piece_at_a_time():
    busy = Busy()
    for turn in range(40):
        busy.hear("faulty", messages.Get(OLD, list(range(8 * turn, 8 * turn + 8)), 100))
        busy.keep_talking(0.5)
        assert turn < 20 or busy.swarm._state.uplink.pieces_in_flight <= 1


def test_made_up_addresses_push_out_no_others_and_are_dialled_slowly():
    busy = Busy()
    busy.hear("honest", messages.Peers([], [messages.PeerRecord("real", ["/dns/real/tcp/1"], 0)]))
    dials = 0
    for turn in range(240):
        names = [f"nobody-{turn}-{number}" for number in range(16)]
        busy.hear(
            "faulty", messages.Peers([], [messages.PeerRecord(name, [f"/dns/{name}/tcp/1"], 0) for name in names])
        )
        busy.keep_talking(0.25)
        for dial in busy.take(actions.Dial):
            dials += 1
            busy.handle(events.DialFailed(dial.address, events.DialFault.UNREACHABLE, "connection refused"))
    known = busy.swarm._mesh.contacts.by_address
    assert "real" in [address.host for address in known]
    assert len(known) < 2 * address_book.MAX_LEADS
    assert 100 < dials <= 128 + 8 * 60 + 1


def test_made_up_nodes_do_not_keep_a_real_one_out_of_the_reports(monkeypatch):
    monkeypatch.setattr(reports, "MAX_REPORTS", 64)
    busy = Busy("seeding")
    busy.hear("honest", messages.Reports([report_of(1)]))
    busy.hear("faulty", messages.Reports([report_of(number) for number in range(100, 200)]))
    busy.hear("other", messages.Reports([report_of(2)]))
    busy.hear("faulty", messages.Reports([report_of(number) for number in range(200, 300)]))
    heard = [report.raw for _, report in busy.swarm.reports()]
    assert len(heard) <= 64
    assert {report_of(1), report_of(2)} <= set(heard)


@pytest.mark.parametrize("kind", ["reports", "records"])
def test_signatures_past_the_allowance_are_not_checked(kind):
    busy = Busy()
    message = {"reports": messages.Reports, "records": messages.Records}[kind]([b"junk"])
    getattr(busy.neighbours["faulty"].limits, kind).take(busy.now, 20_000)
    for peer in ("faulty", "other"):
        busy.hear(peer, message)
    assert [it.peer for it in busy.take(actions.Disconnect)] == ["other"]


def test_a_host_that_keeps_coming_back_under_new_names_is_barred_for_a_while():
    busy = Busy()
    foreign = messages.Reports([report_of(1, swarm=bytes(32))])
    for number in range(20):
        busy.handle(events.Connected(f"name-{number}", "one-host", None))
        busy.hear(f"name-{number}", foreign)
    assert busy.swarm._state.counters.bans == 8
    busy.handle(events.Connected("elsewhere", "another-host", None))
    busy.now += bans.BAN_SECONDS
    busy.handle(events.Connected("later", "one-host", None))
    assert {"elsewhere", "later"} <= busy.neighbours.keys()


def test_one_host_cannot_keep_every_place(monkeypatch):
    monkeypatch.setattr(mesh, "MAX_NEIGHBOURS", 16)
    busy = Busy()
    busy.keep_talking(0.25)
    for number in range(40):
        busy.handle(events.Connected(f"name-{number}", "one-host", None))
    busy.handle(events.Connected("newcomer", "another-host", None))
    assert len(busy.neighbours) == 16
    assert {"newcomer", "honest"} <= busy.neighbours.keys()


@pytest.mark.parametrize(
    "message",
    [
        messages.Have(ATTEMPT, 0, bytes(messages.MAX_BITMAP_BYTES + 1)),
        messages.Reports([bytes(messages.MAX_REPORT_BYTES + 1)]),
        messages.ManifestData(bytes(messages.MAX_SEAL_BYTES + 1), b""),
        messages.Get(ATTEMPT, [0] * (messages.MAX_ITEMS + 1), 0),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_field_past_its_limit_is_refused(message):
    with pytest.raises(FormatError):
        messages.decode_message(messages.encode_message(message))


def test_text_from_a_peer_stays_one_short_line():
    assert as_line("é\n2026 ERROR \x1b[2J\u202e") == r"é\n2026 ERROR \x1b[2J\u202e"
    assert len(as_line("x" * 100_000)) < 400


def test_the_fuzzer_has_a_seed_for_every_kind_of_message_and_each_runs():
    seeds = list(wire_seeds())
    for seed in seeds:
        wire(seed)
    tags = {step[2] for seed in seeds for step in seed[1:].split(b"\xc1\xc1")}
    assert tags >= {kind.__struct_config__.tag for kind in messages.Message.__args__}
