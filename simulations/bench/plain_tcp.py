"""What one TCP connection carries over a lossy link. Needs root."""

import argparse
from dataclasses import dataclass, replace

from simulations.bench.testbed import Network, open_testbed
from simulations.netlab.probes import congestion_control, tcp_connection, tcp_mbit

LOSSY_LINK = Network(100, (100,), rtt_ms=100, loss=0.01)

_WARM_UP_SECONDS = 5.0  # slow start overshoots what the connection can keep up


@dataclass(frozen=True)
class TcpThroughput:
    """The payload that one TCP connection carried, in Mbit/s."""

    congestion: str  # as the sending socket reports it
    mbit: float


def one_tcp_connection(network: Network, congestion: str, seconds: float = 30.0) -> TcpThroughput:
    """From the source to the first receiver. Losses come by chance, so short runs differ widely."""
    with (
        open_testbed(replace(network, congestion=congestion)) as testbed,
        tcp_connection(testbed.source, testbed.receivers[0]) as (sending, receiving),
    ):
        return TcpThroughput(congestion_control(sending), tcp_mbit(sending, receiving, seconds, _WARM_UP_SECONDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    for congestion in ("cubic", "reno"):
        print(one_tcp_connection(LOSSY_LINK, congestion, seconds))


if __name__ == "__main__":
    main()
