"""Test hosts in network namespaces, on links that are slow, lossy, far away or behind NAT. Needs Linux and root.

    host --- modem --- core --- modem --- host

Each of these is a namespace. A packet leaves its host, waits in the modem's queue for the uplink, may be lost and is
delayed in the core, and waits there for the receiver's downlink. Several hosts may share a modem, as a site does.
Nothing connects any of them to the real network.

Start at `lab.open_lab`. This package imports nothing of p2psync.
"""
