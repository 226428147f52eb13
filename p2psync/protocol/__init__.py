"""The formats that nodes sign and exchange. The repository's protocol/ folder specifies them, under the same names.

- `invite` and `addresses`: the text with which a node joins, and the addresses in it.
- `handshake`: proving the swarm's secret on a new connection.
- `messages`: everything that neighbours send each other.
- `records`: positions, and the signed parts, seals, grants and reports.
- `credentials`: the key that a trainer signs with.
- `parts`: cutting a patch into parts and chunks, and sealing it.
- `conditions`: the reason codes and the other vitals in a report.
- `call_records`: the trainer's calls to one node.
- `rollouts`, `exchanges` and `offers`: what the trainer asks of an engine, how, and what an engine says it can do.
- `request_checks`: what a request needs of an engine, and what it may not bring there.
- `untrusted`: guards for a peer's bytes and text.
- `limits`: numbers that several packages must agree on.
- `mirror`: the objects in a mirror.

The fields of a `Packed` class travel by position, so new ones may only be appended. What a node decides is in `swarm`.
This package has no I/O, clock or randomness, and may import only `codec` and the layers below.
"""
