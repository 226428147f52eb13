"""`p2psync serve` with SGLang. Experimental: it is checked against the source of SGLang, and has not run with it."""
