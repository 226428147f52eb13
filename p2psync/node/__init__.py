"""The node process. `settings`, `ipc` and `listening` are light enough for clients to import."""
