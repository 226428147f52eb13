"""The `p2psync` command."""
