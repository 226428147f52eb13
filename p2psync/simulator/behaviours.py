"""What a faulty node says in place of the truth, and what it says unprompted. Inside, it runs the honest protocol."""

from itertools import count

from msgspec.structs import replace

from p2psync.protocol import messages
from p2psync.protocol.messages import MAX_ITEMS, Message
from p2psync.protocol.records import MAX_CHUNKS, NOTHING, Position
from p2psync.simulator.scenario import Behaviour
from p2psync.simulator.versions import Versions
from p2psync.swarm.swarm import Swarm

UNPROMPTED_SECONDS = 0.25

_FALSE_HEAD = Position(0, 0, 1 << 40)
_FALSE_UPLINK = 1 << 50
_GREEDY_CHUNKS = 16
_FLOOD_ROUNDS = 4


class Misbehaviour:
    """Changes the messages that one faulty node sends, and makes up more. Its `SimulatedNode` calls it."""

    def __init__(self, behaviour: Behaviour, swarm: Swarm, versions: Versions) -> None:
        self._behaviour = behaviour
        self._swarm = swarm
        self._versions = versions
        self._made_up = count()
        self.serves_pieces = behaviour not in ("lying", "silent", "boasting")
        self.sends_unprompted = behaviour in ("boasting", "greedy", "flooding")

    def distort(self, batch: list[Message]) -> list[Message]:
        """Returns what is sent in place of the messages that the honest core wants to send."""
        return [distorted for message in batch if (distorted := self._distort(message)) is not None]

    def unprompted(self) -> list[Message]:
        """Makes the messages that each neighbour gets, every `UNPROMPTED_SECONDS`."""
        attempt = self._versions.newest.attempt
        patch = self._versions.patches.get(attempt)
        chunks = [] if patch is None else list(range(patch.parts[-1].chunks.stop))
        if self._behaviour == "flooding":
            requests: list[Message] = [
                messages.GetSeals(NOTHING),
                messages.GetParts(attempt, 0),
                messages.GetManifest(origin=False),
                messages.Ping(0),
                messages.Widen(MAX_ITEMS),
                messages.Get(attempt, chunks[:1] * MAX_ITEMS, MAX_CHUNKS),
            ]
            return [messages.Peers([], [self._false_peer() for _ in range(16)]), *requests * _FLOOD_ROUNDS]
        if not chunks:
            return []
        if self._behaviour == "boasting":
            return [messages.Pushing(attempt, chunks[:MAX_ITEMS])]
        return [messages.Get(attempt, chunks[:_GREEDY_CHUNKS], MAX_CHUNKS)]

    def _distort(self, message: Message) -> Message | None:
        match self._behaviour, message:
            case ("silent", _) | ("trickling", messages.Got()):
                return None
            case "lying", messages.Have(key) if progress := self._swarm.patch_progress(key):
                return messages.Have.of(key, progress.known)
            case "boasting", messages.Status() as status:
                head = _FALSE_HEAD
                return replace(status, head=head, held=head, tip=head, log_after=NOTHING, log_through=head, hops=0)
            case "greedy" | "trickling", messages.Status() as status:
                return replace(status, uplink=_FALSE_UPLINK, takes_pushes=True)
            case "greedy" | "trickling", messages.Get() as get:
                return replace(get, lacking=MAX_CHUNKS, holders=1)
        return message

    def _false_peer(self) -> messages.PeerRecord:
        name = f"nobody-{self._swarm.peer_id[-8:]}-{next(self._made_up)}"
        return messages.PeerRecord(name, [f"/dns/{name}/tcp/{port}" for port in (1, 2)], 0, _FALSE_UPLINK)
