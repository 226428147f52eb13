"""A mirror's objects, and what its writer and its readers decide. protocol/mirror.md has the format."""
