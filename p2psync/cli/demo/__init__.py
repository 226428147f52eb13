"""`p2psync demo`: a real GRPO run, followed by a swarm on this machine."""
