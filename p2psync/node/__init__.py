"""The node process: it runs the swarm's core with real sockets, disks and time, and serves the clients on its host.

It starts in this order:

- `main` is the entry point, and `starter` ends the process when the client that started it is gone.
- `resources` locks the home, `ports` opens the ports, and `membership` finds the invite and the trainer's key.
- `invite_addresses` picks the addresses that a trainer puts into its invite.
- `service` opens the store and starts the tasks.

While it runs:

- `driver` gives events to the core, and carries out the core's actions.
- `control/` answers clients on the Unix socket, and `rpc_router` passes rollout calls to and from them.
- `scheduling` shares a trainer's prompts among the swarm's engines.
- `identity` deals with a twin, a node with the same peer id.
- `net` has the connections to other nodes, and `storage` runs the store's jobs and the disk queue.
- `log_queue` writes the log in a thread.
- `mirror` reads and writes a bucket, and `monitoring` has the status and the metrics.

All of this runs on one trio loop, which touches no disk and waits on no thread's lock.

It may import `ipc`, `options`, `store`, `swarm` and the packages below them, but never torch. No other package imports
libp2p or trio.
"""
