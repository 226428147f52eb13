"""What a user tells a node, from Python or from the command line, and how it is read and checked.

- `node_settings`: `NodeOptions`, the one declaration of a node's options, and the `Settings` that a node starts with.
- `checks`: checking each option's value, and comparing options with those of a running node.
- `invite_files`: reading an invite from a file, from text or from the environment.
- `peer_lists`: reading a file of addresses, and splitting a string of them.
- `mirror_location`: parsing a mirror's folder or URL, and keeping its secrets out of messages.
- `toml_files`: reading a settings file or a scenario.

The order of flags, variables and the settings file is in `cli.settings`. Bytes become text in `system.text_files`.
This package may import `store` and the packages below it, and never torch, trio, libp2p or Typer.
"""
