"""libp2p's multistream-select, adjusted: yamux means this package's `Connection`, and protocol names are short."""

from typing import cast

from libp2p.abc import IMultiselectCommunicator, IMuxedConn, ISecureConn
from libp2p.custom_types import StreamHandlerFn, TProtocol
from libp2p.exceptions import ParseError
from libp2p.io.exceptions import IOException
from libp2p.peer.id import ID
from libp2p.protocol_muxer.exceptions import MultiselectCommunicatorError
from libp2p.protocol_muxer.multiselect import DEFAULT_NEGOTIATE_TIMEOUT, Multiselect
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.stream_muxer.muxer_multistream import MuxerMultistream
from libp2p.utils.varint import read_varint_prefixed_bytes_limited

from p2psync.node.net.channel.connection import Connection

YAMUX = TProtocol("/yamux/1.0.0")
MAX_NAME_BYTES = 1024


class LeanMuxer(MuxerMultistream):
    """Makes a `Connection` once yamux is agreed. The stock class builds its own Yamux, whichever class it is given."""

    def __init__(self, timeout: int) -> None:
        super().__init__({YAMUX: Connection}, timeout)

    async def new_conn(self, conn: ISecureConn, peer_id: ID) -> IMuxedConn:
        await self.select_transport(conn)
        return self._annotate_connection(Connection(conn, peer_id), conn, YAMUX)


class BoundedCommunicator(MultiselectCommunicator):
    """Reads a protocol name of limited length. The stock class would gather tens of megabytes from a stranger."""

    async def read(self) -> str:
        try:
            line = (await read_varint_prefixed_bytes_limited(self.read_writer, MAX_NAME_BYTES)).decode()
        except (ParseError, IOException, UnicodeDecodeError) as error:
            raise MultiselectCommunicatorError("no protocol name came") from error
        if not line.endswith("\n"):
            raise MultiselectCommunicatorError("a protocol name lacks its newline")
        return line[:-1]


class BoundedMultiselect(Multiselect):
    """Negotiates the protocol of each inbound stream through a `BoundedCommunicator`."""

    async def negotiate(
        self, communicator: IMultiselectCommunicator, negotiate_timeout: int = DEFAULT_NEGOTIATE_TIMEOUT
    ) -> tuple[TProtocol | None, StreamHandlerFn | None]:
        stream = cast(MultiselectCommunicator, communicator).read_writer
        return await super().negotiate(BoundedCommunicator(stream), negotiate_timeout)
