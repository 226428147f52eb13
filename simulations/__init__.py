"""Benchmarks and scenarios. They are not part of the installed package, and may import any of it.

- `bench` has the benchmarks behind docs/performance.md.
- `netlab` builds test networks in Linux namespaces, for those benchmarks and for tests.
- Each `.toml` file is a scenario for the simulator.
"""
