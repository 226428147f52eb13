"""How closely the test network keeps to the delays and rates that it is given. Each ratio should be near 1."""

from simulations.netlab.availability import why_unavailable
from simulations.netlab.lab import Lab, open_lab
from simulations.netlab.link import Link
from simulations.netlab.probes import send_datagrams, tcp_connection, tcp_mbit

_DELAY_MS = 50
_JITTER_MS = 10
_MBIT = 10


def least_delay_ms(lab: Lab, link: Link, count: int, per_second: float) -> float:
    return min(send_datagrams(lab.add_host(link), lab.add_host(), count, per_second).delays_ms)


def carried_mbit(lab: Lab, sender: Link, receiver: Link) -> float:
    with tcp_connection(lab.add_host(sender), lab.add_host(receiver)) as ends:
        return tcp_mbit(*ends, seconds=3)


def main() -> None:
    if reason := why_unavailable():
        raise SystemExit(reason)
    with open_lab() as lab:
        steady = least_delay_ms(lab, Link(delay_ms=_DELAY_MS), count=8000, per_second=8300)
        print(f"Least delay at 100 Mbit/s: {steady / _DELAY_MS:.2f}")
        jittering = least_delay_ms(lab, Link(delay_ms=_DELAY_MS, jitter_ms=_JITTER_MS), count=200, per_second=50)
        print(f"Least delay with jitter: {jittering / (_DELAY_MS - _JITTER_MS):.2f}")
        print(f"TCP through a capped uplink: {carried_mbit(lab, Link(uplink_mbit=_MBIT), Link()) / _MBIT:.2f}")
        print(f"TCP through a capped downlink: {carried_mbit(lab, Link(), Link(downlink_mbit=_MBIT)) / _MBIT:.2f}")


if __name__ == "__main__":
    main()
