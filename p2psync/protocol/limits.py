"""Limits that the swarm's core and the code around it must agree on."""

MAX_CONNECTIONS_PER_PEER = 16
USUAL_NEIGHBOURS = 12  # what a node with an ordinary uplink seeks
PUNCH_SECONDS = 4.0  # long enough for TCP to send a lost SYN twice more

HEARD_SECONDS = 30.0  # a node whose last report is older counts as silent
MAX_REPORTS = 20_000  # nodes whose latest report is kept
MAX_ERRANDS = 32  # pieces that a node fetches for its neighbours at one time
MAX_OWNERS = 200  # each is a neighbour of the signer
