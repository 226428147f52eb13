"""Whether this machine can build a lab."""

import os
import shutil
import sys

from simulations.netlab.namespace import LabError, run

_TOOLS = ("ip", "tc", "nft", "ethtool", "mount", "unshare")


def why_unavailable() -> str | None:
    """Asks only what the machine permits, so that a fault in the lab itself fails tests and does not skip them."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [tool for tool in _TOOLS if shutil.which(tool) is None]:
        return f"{', '.join(missing)} not found: scripts/network-prerequisites.sh installs what is needed"
    try:
        run("unshare", "--net", "--mount", "ip", "link", "add", "type", "veth")
    except LabError as error:
        return f"network namespaces cannot be made here ({error})"
    if not os.path.exists("/dev/net/tun"):
        return "delayed links need /dev/net/tun"
    return None
