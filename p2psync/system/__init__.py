"""Helpers around the operating system.

- `files`: durable writes, and files that several threads share.
- `closing`: closes files in the background, for the network loop.
- `text_files`: decoding the text files that users give.
- `memory`: shared memory, and how much memory is free.
- `cgroups`: the memory limits of containers and job schedulers.
- `holes`, `open_writers`: signs that a file is still being written.
- `extras`: the error for an optional dependency that is missing.
- `listening`: opening ports, and finding this host's addresses.

It may import `protocol`, `codec` and `errors`.
"""
