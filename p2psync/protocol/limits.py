"""Limits that the core and the code around it must agree on."""

MAX_CONNECTIONS_PER_PEER = 16

HEARD_SECONDS = 30.0
MAX_REPORTS = 20_000

USUAL_NEIGHBOURS = 12
