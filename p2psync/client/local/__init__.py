"""The node on this host, as a client sees it: starting it, asking it, leasing its weights and stopping it.

- `session`: attaches to the home's node or starts one, waits on its status, and takes leases.
- `process`: the node's child process.
- `start_worker`: opens the session of a worker or a relay, with its base.
- `shared_home`: lets the ranks of a host share one node.
- `checked_weights`: checks what a client copies out of the node's memory.
- `node_log`: passes the node's warnings to this process's logging.

Of `client`, it may import only `arguments` and `checkpoints`.
"""
