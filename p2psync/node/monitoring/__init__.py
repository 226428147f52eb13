"""What a node tells people about itself and its swarm: its status, its metrics, and the warnings in its log.

Start with `node_monitor`, which watches the driver and owns the state of the next three:

- `node_table` lists the other nodes from their reports, and notices those that go silent.
- `recent_patches` lists the last patches, and times how each spreads through the swarm.
- `problem_log` writes a line when the node is held up, recovers or skips versions.

The other modules:

- `diagnosis` ranks the causes that can hold a node up. It is a pure function of facts that the monitor collects.
- `readiness` says whether the node is ready, and why not.
- `status_builder` puts all of this into the `NodeStatus` that clients get.
- `metrics` turns a `NodeStatus` into Prometheus metrics.
- `metrics_server` serves those and the health checks over HTTP. It alone runs outside the network loop, in a thread.

This package only reads the rest of the node. It may import `node.driver` and the packages below `p2psync.node`. The
driver does not import it, and calls it through `DriverObserver`.
"""
