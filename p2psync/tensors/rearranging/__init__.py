"""The same weights under two sets of names and layouts: a live model's, and those in which they are stored.

A mixture of experts, for example, holds a layer's experts in one tensor, and stores a tensor for each of them.

- `name_map`: a `NameMap` says which elements of a live tensor are which of a stored one. It needs no torch.
- `tracing`: finds that out by watching a conversion run on tensors that have no values.
- `cutting`: the view of a live tensor, or of one rank's shard of it, that holds a piece of a stored tensor.
- `storing`: live tensors as the stored ones.

Nothing here knows an architecture. It may import `sharding` and the modules directly in `tensors`.
"""
