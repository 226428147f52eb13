"""What a node does with introductions and with requests for them, honest or not."""

from random import Random

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol import messages
from p2psync.protocol.addresses import parse_address
from p2psync.protocol.handshake import FEATURES
from p2psync.protocol.reach import Reach
from p2psync.protocol.records import Position
from p2psync.swarm import actions, events
from p2psync.swarm.config import SwarmConfig
from p2psync.swarm.events import Origin
from p2psync.swarm.peers import hole_punching, mesh
from p2psync.swarm.swarm import Swarm
from tests.support.lab import ROOT

LOCAL = parse_address("192.168.1.2:40000")
OBSERVED = parse_address("198.51.100.1:40000")
OTHER = parse_address("198.51.100.9:50000")


class Node:
    def __init__(self, listening=("0.0.0.0:4001",), **options):
        config = SwarmConfig(
            ROOT, Ed25519PrivateKey.generate(), 0, listening=list(map(parse_address, listening)), **options
        )
        self.swarm = Swarm(config, Random(0), 0.0)
        self.now = 0.0

    def connect(self, peer, remote, origin, local=LOCAL, observed=OBSERVED):
        endpoints = events.Endpoints(origin, local, remote, observed)
        dialled = remote if origin is Origin.DIALLED else None
        self.swarm.handle(events.Connected(peer, remote.host, dialled, endpoints, frozenset(FEATURES)), self.now)
        self.hear(peer, messages.Profile(punches=True))

    def hear(self, peer, message):
        return self.swarm.handle(events.Received(peer, message), self.now)

    def wait(self, seconds, speaking=("introducer",), **status):
        """Returns the actions. Only the neighbours that are `speaking` send their status meanwhile."""
        done = []
        for _ in range(round(4 * seconds)):
            self.now += 0.25
            for peer in speaking:
                done += self.hear(peer, messages.Status(**{"hops": 1} | status))
            done += self.swarm.handle(events.Tick(), self.now)
        return done

    def punches_after(self, peer, message):
        return [action for action in self.hear(peer, message) if isinstance(action, actions.Punch)]


def introduced(**options):
    node = Node(**options)
    node.connect("introducer", parse_address("203.0.113.5:4001"), Origin.DIALLED)
    return node


def test_an_introducer_names_only_the_addresses_that_it_sees():
    node = Node()
    node.connect("one", OBSERVED, Origin.ACCEPTED)
    node.connect("other", OTHER, Origin.ACCEPTED)
    node.hear("one", messages.Peers(["/ip4/192.0.2.77/tcp/22"], []))
    assert node.hear("one", messages.Introduce("other")) == [
        actions.Send("other", messages.Introduction("one", str(OBSERVED), str(OTHER))),
        actions.Send("one", messages.Introduction("other", str(OTHER), str(OBSERVED))),
    ]
    for nobody in ("one", "a stranger"):
        assert node.hear("one", messages.Introduce(nobody)) == [actions.Send("one", messages.NoIntroduction(nobody))]
    answered = sum(bool(node.hear("one", messages.Introduce("other"))) for _ in range(500))
    assert answered < 50


def test_a_punch_leaves_from_the_port_that_the_introducer_has_seen():
    node = introduced()
    introduction = messages.Introduction("other", str(OTHER), str(OBSERVED))
    assert node.punches_after("introducer", introduction) == [actions.Punch("other", LOCAL, OTHER)]
    assert node.punches_after("introducer", introduction) == []
    assert node.punches_after("introducer", messages.Introduction("third", str(OTHER), str(OTHER))) == []


@pytest.mark.parametrize(("listening", "reach"), [((), Reach.STRICT), (("127.0.0.1:4001",), Reach.UNKNOWN)])
def test_a_node_that_is_kept_off_the_network_does_not_punch(listening, reach):
    node = introduced(listening=listening)
    assert node.punches_after("introducer", messages.Introduction("other", str(OTHER), str(OBSERVED))) == []
    assert node.swarm.status().reach is reach


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1:22",
        "192.168.1.1:80",
        "10.0.0.1:80",
        "169.254.1.1:80",
        "224.0.0.1:80",
        "255.255.255.255:80",
        "0.0.0.0:80",
        "198.51.100.9:0",
        "[::ffff:127.0.0.1]:22",
        "[2001:db8::1]:80",
        "host.example:80",
        "nonsense",
    ],
)
def test_an_introducer_cannot_aim_a_node_at_its_own_network(address):
    assert introduced().punches_after("introducer", messages.Introduction("other", address, str(OBSERVED))) == []


def test_false_introductions_are_limited_to_one_in_two_seconds():
    node = introduced()
    made = 0
    for number in range(1000):
        node.now = number / 10
        made += len(
            node.punches_after("introducer", messages.Introduction(f"peer-{number}", str(OTHER), str(OBSERVED)))
        )
    assert 50 <= made <= 32 + 50 + 1


def test_further_punches_only_go_to_the_host_of_a_punched_neighbour():
    node = introduced()
    more = messages.PunchMore(str(OBSERVED), list(range(2000, 2016)))
    assert node.punches_after("introducer", more) == []
    node.connect("other", OTHER, Origin.PUNCHED)
    punches = [punch for _ in range(100) for punch in node.punches_after("other", more)]
    assert {punch.remote.host for punch in punches} == {OTHER.host}
    assert 15 <= len(punches) <= 64


def test_a_dial_from_its_own_network_does_not_make_a_node_reachable():
    node = Node()
    node.connect("mate", parse_address("192.168.1.3:50000"), Origin.ACCEPTED, observed=LOCAL)
    assert node.swarm.status().reach is Reach.REACHABLE  # by all that it knows of
    node.connect("introducer", parse_address("203.0.113.5:4001"), Origin.DIALLED)
    assert node.swarm.status().reach is Reach.UNKNOWN
    node.connect("other", OTHER, Origin.ACCEPTED)
    assert node.swarm.status().reach is Reach.REACHABLE


def leads(*peers):
    return messages.Peers([], [messages.PeerRecord(peer, [], None, 0, 2, "", True) for peer in peers])


def asked_for(done):
    sent = [action.message for action in done if isinstance(action, actions.Send)]
    return [message.peer for message in sent if isinstance(message, messages.Introduce)]


@pytest.mark.parametrize("answer", [None, "10.0.0.7:40000"])
def test_a_node_stops_asking_for_an_introduction_that_leads_to_no_punch(answer):
    node = introduced()
    asks = 0
    for _ in range(100):
        node.hear("introducer", leads("other"))
        if asked_for(node.wait(1)):
            asks += 1
            if answer:
                node.hear("introducer", messages.Introduction("other", answer, str(OBSERVED)))
    assert asks == hole_punching.TRIES


def test_a_flood_of_made_up_peers_keeps_no_real_one_from_being_asked_for():
    node = introduced()
    node.connect("faulty", parse_address("203.0.113.6:4001"), Origin.DIALLED)
    asks = []
    for second in range(100):
        if second == 60:
            node.hear("introducer", leads("real"))
        for half in range(2):
            node.hear("faulty", leads(*(f"{second}-{half}-{number}" for number in range(16))))
        asks += asked_for(node.wait(1, speaking=("introducer", "faulty")))
    assert "real" in asks
    assert len(asks) < 150


def test_a_neighbour_that_has_gone_silent_is_punched_when_it_comes_back():
    node = introduced()
    node.connect("other", OTHER, Origin.PUNCHED)
    back = messages.Introduction("other", str(OTHER._replace(port=50001)), str(OBSERVED))
    assert node.punches_after("introducer", back) == []
    node.wait(3)
    assert len(node.punches_after("introducer", back)) == 1


def test_punches_that_others_asked_for_count_neither_against_the_peer_nor_against_this_node():
    node = Node()
    moved = OBSERVED._replace(port=1234)
    node.connect("introducer", parse_address("203.0.113.5:4001"), Origin.DIALLED, observed=moved)
    for _ in range(10):
        (punch,) = node.punches_after("introducer", messages.Introduction("other", str(OTHER), str(moved)))
        node.swarm.handle(events.PunchFailed(punch.peer, punch.local, punch.remote), node.now)
    assert node.swarm.status().reach is Reach.UNKNOWN


def test_a_punch_inside_its_own_network_does_not_make_a_node_punched():
    node = introduced()
    node.connect("mate", parse_address("192.168.1.3:50000"), Origin.PUNCHED, observed=LOCAL)
    assert node.swarm.status().reach is Reach.UNKNOWN


def test_a_node_that_a_neighbour_feeds_from_a_mirror_is_not_stranded():
    behind_a_relay = {"hops": messages.NO_WEIGHTS_HOPS}
    node = introduced()
    node.wait(20, **behind_a_relay)
    assert node.swarm.status().why_stranded is not None
    node.wait(1, held=Position(0, 0, 1), **behind_a_relay)
    node.wait(60, **behind_a_relay)
    assert node.swarm.status().why_stranded is None
    node.wait(20, head=Position(0, 0, 2), **behind_a_relay)
    assert node.swarm.status().why_stranded is not None


def test_a_full_relay_without_weights_admits_whoever_it_has_made_room_for(monkeypatch):
    node = Node(role="relay", holds_weights=False)
    visitors = [f"visitor-{number}" for number in range(6)]
    for number, peer in enumerate(visitors):
        node.connect(peer, OTHER._replace(host=f"198.51.100.{10 + number}"), Origin.ACCEPTED)
    node.wait(11, speaking=visitors)
    monkeypatch.setattr(mesh, "MAX_NEIGHBOURS", 4)
    node.connect("newcomer", OTHER, Origin.ACCEPTED)
    assert node.swarm.is_neighbour("newcomer")
    assert len(node.swarm.status().neighbours) == 6


def test_a_neighbour_that_came_by_ipv6_is_named_with_its_public_ipv4_address_too():
    node = Node()
    node.connect("public", parse_address("[2001:db8::6]:50000"), Origin.ACCEPTED)
    interfaces = ["/ip4/198.51.100.6/tcp/4001", "/ip4/10.0.0.6/tcp/4001", "/ip6/2001:db8::6/tcp/4001"]
    node.hear("public", messages.Peers(["/ip4/0.0.0.0/tcp/4001", "/ip6/::/tcp/4001"], [], local=interfaces))
    done = node.swarm.handle(events.Connected("other", OTHER.host, None), node.now)
    (peers,) = [it.message for it in done if isinstance(it, actions.Send) and isinstance(it.message, messages.Peers)]
    assert [lead.addresses for lead in peers.others] == [[interfaces[0], interfaces[2]]]
