"""The server that `p2psync serve` runs when it is given no command: Transformers behind OpenAI's API."""
