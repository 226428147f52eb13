"""`doctor`: what is wrong with a home, its node, or its way to the swarm.

- `run`: runs every check that applies, and shows the result.
- `home_checks`: the home's files, and the node that runs in it.
- `network_checks`: dialling each address, and reading the mirror.
- `check`: one line of the result.

This package may import `cli.ui` and the packages below `cli`.
"""
