"""What a node and the clients on its host share: the requests between them, and the forms of its status and log.

- `requests`: what a client may ask, and the replies.
- `jobs`: what a client and the trainer's scheduler say to each other.
- `payloads`: the bytes in the scheduler's calls, which an engine's process reads.
- `connection`: a client's end of one request. The node's end is `node/control/`.
- `framing`: how a message and its file descriptors cross the socket.
- `socket_path`: where that socket is.
- `lease`: a client's hold on the node's weights.
- `fork_safety`: keeps a client's sockets and pipes from its forked children.
- `status`: the fields of `p2psync status --json`.
- `reasons`: the names and words for what holds a node up.
- `node_label`: how a message names a node.
- `logs`: plain and JSON log lines, and `node.log`.
- `probe_records`: what `doctor` and its dialling process tell each other.

It may import `options`, `store` and the packages below them, and never torch, trio or libp2p.
"""
