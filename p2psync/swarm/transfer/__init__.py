"""Moving pieces between neighbours. A piece is a chunk of a patch, or a segment of the weights.

- `fetching`: which piece to ask of which neighbour, and when to ask again. The next two build on it.
- `chunks`: downloading patches, and forwarding their signed parts.
- `segments`: downloading the segments that a newcomer, a damaged node or one that skips ahead lacks.
- `site_imports`: which pieces this node brings into its site, and which it leaves to its mates.
- `holdings`: telling neighbours which segments a partial node holds.
- `orphans`, `errands`: finding the pieces that no neighbour offers, and fetching those for a neighbour.
- `announcing`: when each neighbour is told of new pieces.
- `uploads`: whose request is served next, and which are refused.
- `super_seeding`: the trainer's push of the first copy of each chunk.
- `passing_on`: the push of that copy by the node that got it.

Which versions to fetch is decided in `swarm.sync`. This package may import `swarm.state`, the swarm's events and
actions, `protocol` and the layers below.
"""
