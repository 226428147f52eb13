"""The weights in shared memory, and the way from one version to the next.

- `weights`: one version's bytes, which the node writes and its clients map.
- `residence`: whether they are in memory or in a mapped file, and whether they fit.
- `changeset`: a version's uncoded changes, in memory or spilled to disk.
- `draft`: the next version, verified beside the current one and then committed.
- `encoder`: from a trainer's changes to a signed patch and a draft.
- `decoder`: from a received patch to a draft.
- `recent_changes`: the last few versions' changes, for live models.

It may import `store.disk`, `system`, `protocol` and `codec`.
"""
