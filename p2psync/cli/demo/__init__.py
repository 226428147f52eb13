"""`demo`: a real GRPO run, followed by a swarm on this machine.

- `run`: the trainer's process, which starts the workers and prints the table.
- `worker`: a worker's process, and the trainer's handle on it.
- `grpo`: the training step.
- `policies`: the models.
- `digest`: the independent hash with which models are compared.

This package may import `cli.ui`, `cli.signals` and the packages below `cli`.
"""
