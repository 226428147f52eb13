"""The node's TCP connections to other nodes, on top of py-libp2p.

A socket becomes a neighbour in four steps:

- `tcp` opens a socket to an address, or `punching` opens one through two NATs.
- `host` upgrades it to an encrypted, multiplexed libp2p connection.
- `connection_manager` runs those steps, has both ends prove the swarm's secret, and keeps each neighbour's links.
- `link` sends and receives the swarm's messages on one proven connection.

The other modules:

- `channel` is the implementation of Noise transport messages and yamux beneath every connection.
- `uploads` reads the chunks, segments and manifests that neighbours ask for.
- `gossip` spreads new seals with GossipSub, and `pubsub` adapts py-libp2p's GossipSub to a private swarm.
- `fault_injection` drops, damages and delays outgoing data on purpose, as in `demo --loss`.
- `probe` is the process with which `doctor` tries addresses.

Whom to dial and what to send is decided in `p2psync.swarm`, not here. This package may import the packages below
`p2psync.node`, and nothing else of the node.
"""
