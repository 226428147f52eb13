"""Messages between the trainer and one node, which other nodes forward.

- `reports`: each node's report of its version and its condition, on its way to the trainer.
- `twins`: noticing from reports that two nodes share an identity, and which of them gives way.
- `calls`: the trainer's calls, such as requests for rollouts, and their answers.

It may import the swarm's `state` and `sync`, its events, actions and config, and the layers below.
"""
