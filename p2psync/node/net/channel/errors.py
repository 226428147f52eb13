"""The errors with which a stream or a connection ends.

libp2p has one family of errors below its NetStream and another above it. A stream is used from both sides, so each of
its errors belongs to both.
"""

from libp2p.network.stream import exceptions as net
from libp2p.stream_muxer import exceptions as muxed


class StreamEnded(muxed.MuxedStreamEOF, net.StreamEOF):
    """The peer has sent all that it will."""


class StreamClosed(muxed.MuxedStreamClosed, net.StreamClosed):
    """This end has said that it will send no more."""


class StreamReset(muxed.MuxedStreamReset, net.StreamReset):
    """One end gave the stream up, or the connection was lost."""


class ProtocolViolation(Exception):
    """The peer broke the wire format or a bound, which ends its connection."""
