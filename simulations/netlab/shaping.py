"""A cap on the rate at which a device sends."""

from simulations.netlab.namespace import Namespace

_BUFFER_MS = 100
_BURST_SECONDS = 0.004  # a timer that fires this late costs no throughput
_FRAME_BYTES = 1514


def cap_rate(router: Namespace, device: str, mbit: float | None) -> None:
    """Not for a host's own device: TCP would notice that queue and hold back, which it cannot do with a modem's."""
    if mbit is not None:
        burst = max(round(mbit * 1e6 / 8 * _BURST_SECONDS), 2 * _FRAME_BYTES)
        bucket = f"tbf rate {round(mbit * 1e6)}bit burst {burst} latency {_BUFFER_MS}ms"
        router.run("tc", "qdisc", "add", "dev", device, "root", *bucket.split())
