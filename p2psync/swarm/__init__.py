"""The core of a node: all its decisions about peers, patches and versions, with no I/O and no clock.

A driver gives a `Swarm` events and the time, and carries out the actions that come back. The node, the simulator and
the tests each have a driver of their own. Start with `swarm`. Other packages may import only these five modules:

- `swarm`: `Swarm`, which routes each event to the part that handles it.
- `config`: what a `Swarm` is made with.
- `events` and `actions`: what goes in, and what comes out.
- `status`: the frozen views that its queries return.

The subpackages are private. Each may import those above it in this list:

- `state`: the data that all the parts share.
- `peers`: whom to be connected to.
- `transfer`: moving chunks and segments.
- `sync`: which versions count, how to reach the newest, and how a trainer makes the next.
- `rpc`: reports to the trainer, and its calls to other nodes.

It may import `protocol` and the layers below.
"""
