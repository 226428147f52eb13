"""Publishing through a node for each host or rank: the owners, which each hold and encode some of the segments.

The first rank leads each version, and all ranks answer it:

- `owners_publisher`: the members of `Publisher`, as collectives.
- `coordinator`: the first rank's side. Start here.
- `participant`: every rank's side.
- `questions`: how the first calls the second.
- `nodes`: which ranks share an owner, and starting and stopping the owners.
- `pieces`: what a rank holds of a tensor, and where its bytes are.
- `stored_versions`: the pieces of a checkpoint, or of a kept version.
- `listings`: joining the ranks' pieces into one table, and finding gaps and conflicts.
- `assignment`: which owner gets each segment, and which rank sends what.
- `shared_maxima`: quantising a block that several ranks hold.
- `spans`: comparing a rank's pieces with its owner's copy, or with a private one.
- `spool`: the file in which a rank's changes wait.
- `routing`: sending the changes to their owners' ranks.
- `merging`: making one set of changes of all that an owner is sent.

It may import `client.distributed`, `client.local` and `client.publishing`, and the packages below `client`.
"""
