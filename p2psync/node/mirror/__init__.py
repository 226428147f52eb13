"""Writing and reading a mirror in a folder or a bucket."""
