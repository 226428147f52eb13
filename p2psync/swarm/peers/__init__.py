"""Finding peers, choosing which to be connected to, and measuring the connections.

- `mesh`: whom to admit, whom to dial, and whom to send away.
- `bans`: which peers and hosts are refused for having broken the rules.
- `cut_off`: noticing that no neighbour has a route to the trainer.
- `address_book`: the known addresses, and when each may be dialled again.
- `peer_exchange`: telling neighbours of other nodes, and learning from them.
- `pings`: measuring round trips and the uplink's queue.
- `connection_scaling`: opening parallel connections to one neighbour.

It may import `swarm.state`, the swarm's config, events and actions, `protocol` and the layers below.
"""
