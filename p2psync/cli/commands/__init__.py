"""Each command's arguments, flags and help. A command imports its handler when it runs, which keeps `--help` quick.

- `swarm`: `init`, `invite`, `publish`, `join`, `serve`, `gateway` and `relay`.
- `operations`: `status`, `doctor`, `export` and `rollback`.
- `keys`: `key delegate`, `key replace` and `key rotate-secret`.
- `patches`: `diff`, `apply` and `inspect`.
- `evaluation`: `demo`, `profile` and `simulate`.
- `flags`: flags that several commands take. Those of every node are made in `cli.settings.node_flags`.

At the top of a module, this package may import `cli.settings`, `cli.signals` and `options.node_settings`. Within a
command, it may import the rest of `cli`, except `main`.
"""
