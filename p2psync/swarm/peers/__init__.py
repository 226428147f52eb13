"""Finding peers, choosing which to be connected to, and measuring the connections.

- `mesh`: whom to admit, how many more neighbours to seek, and when to send some away.
- `quotas`: how many neighbours of each kind a node should have.
- `kin`: the neighbours that a node needs for their shares.
- `dialler`: whom to connect to next.
- `bans`: which peers and hosts are refused for having broken the rules.
- `cut_off`: noticing that no neighbour has a route to the trainer.
- `address_book`: the known addresses, and when each may be dialled again.
- `peer_exchange`: telling neighbours of other nodes, and learning from them.
- `hole_punching`: connecting to a node that cannot be dialled, and `introductions`: helping two others to.
- `reachability`: whether this node can be dialled, or punched.
- `site_finder`: which neighbours are in this node's site.
- `profiles`: telling neighbours of those two findings.
- `pings`: measuring round trips and the uplink's queue.
- `connection_scaling`: opening parallel connections to one neighbour.

It may import `swarm.state`, the swarm's config, events and actions, `protocol` and the layers below.
"""
