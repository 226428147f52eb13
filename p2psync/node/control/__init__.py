"""Answering this host's clients, on the Unix socket in the node's home.

- `server`: `ControlServer`, which routes each request.
- `connection`: the node's end of one client's connection.
- `loans`: what a client is lent of the weights.
- `publishing`: the requests by which a trainer, or a signer and its owners, make a version.

It may import the rest of `node`, but for `service` and `main`, and the packages below.
"""
