"""What a node keeps: the swarm's weights, on disk and in shared memory, and the other files of its home.

- `store`: `Store`, which says which version a node holds and moves it on. Start here.
- `jobs`: doing what the swarm asks of the store, and answering with events.
- `owner_store`, `signing`: what an owner and a signer do beyond that.
- `indexed_parts`: cutting a patch of format 2 into parts.
- `carried`: pieces that were fetched on an errand.
- `assembly`: putting a version together from segments, to skip ahead or to repair.
- `damage`: finding segments that no longer match their hashes.
- `compactors`: when a new snapshot is written, and from what.
- `pins`: keeping a version available for a slow peer.
- `retention`: the rules for which patches and versions are kept.
- `memory/`: weights in shared memory, and encoding and decoding patches against them.
- `disk/`: the snapshot, the log and the kept versions.
- `home/`: the home's small files and keys, and `max_disk`.

It may import `checkpoint`, `system`, the events and actions of `swarm`, `protocol` and `codec`. Its calls block, and it
imports no trio, libp2p or torch.
"""
