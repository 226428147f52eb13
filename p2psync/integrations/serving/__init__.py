"""`p2psync serve`: an engine that is kept at the node's version."""
