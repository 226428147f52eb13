"""The weights as a home's files hold them: a snapshot, and a log of the patches since.

- `disk_store`: the owner of all these files, which decides what stays within `max_disk`.
- `eviction`: the order in which files are removed to stay within it.
- `snapshot`: packs of compressed segments, and the manifest of the version that they start from.
- `patch_log`: signed patches, both those that are arriving and those that were applied.
- `patch_file`: reading one patch's file.
- `replay`: the order in which a snapshot and a log rebuild versions.
- `compaction`: writing a new snapshot, a few segments at a time.
- `contents`: a version's table, hashes and missing segments, whether its bytes are on disk or in memory.
- `disk_weights`, `delta_chain`, `patch_outline`: reading a version straight from the files, as a relay does.
- `home_reader`: reading a snapshot and a log beside a running node.
- `hard_links`, `retained_versions`: keeping old versions in `kept/`, and removing them.
- `kept_versions`: finding and opening an old version, for export and rollback.
- `audit`: checking a whole home, for `p2psync doctor`.

It may import `store.home`, `store.retention`, and the packages below `store`.
"""
