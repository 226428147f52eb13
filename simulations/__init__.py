"""Benchmarks and scenarios. They are not part of the installed package."""
