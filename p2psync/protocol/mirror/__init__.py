"""A mirror's objects, and what its writer and its readers decide. protocol/mirror.md specifies the format.

- `object_names`: what each object is called.
- `object_bodies`: what is in it, and how that is verified.
- `cipher`: the encryption around it.
- `writer_plan`: which patches and snapshots the trainer writes next, and which objects it removes.
- `reader_plan`: which patches or snapshot a node downloads next.

The I/O is in `node.mirror`. This package may import the rest of `protocol` and the layers below.
"""
