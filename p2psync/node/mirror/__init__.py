"""The node's I/O with its mirror, which is an encrypted copy of recent versions in a bucket or a folder.

Start at `manager`, the one part that the running node calls. It starts two tasks:

- `reader` polls the mirror's head on every node. When peers do not deliver, it has `downloading` fetch a patch or a
  snapshot.
- `writer` runs on the trainer alone. It has `uploading` store each patch or snapshot, then writes the index and the
  head, and prunes old objects.

Both reach the objects through three layers, from the top down:

- `async_bucket` runs each request in a thread, within the user's rate limits, and counts the bytes.
- `encrypted_bucket` encrypts and decrypts, and turns a back end's errors into p2psync's. `doctor` uses it too.
- `buckets` has the back ends: a folder, S3, the Hugging Face Hub and HTTP.

`retrying` repeats a step that failed, and `concurrency` transfers a few blocks at a time.

The lower two layers block, even for a folder, so the network loop never calls them directly. They must not import
trio, because `doctor` runs them outside a node.

The objects' format and the choice of what to transfer next are in `p2psync.protocol.mirror`. Whether to download at all
is decided in `p2psync.swarm`. This package may import `p2psync.node.storage` and the packages below `p2psync.node`, and
nothing else of the node.
"""
