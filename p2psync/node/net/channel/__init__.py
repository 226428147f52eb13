"""Noise transport messages and yamux, on the standard wire format, without stock py-libp2p's locks for each frame.

Stock py-libp2p runs the Noise handshake. `negotiation` then makes "yamux" mean this package's `Connection`, and
`upgrade` takes the socket and the keys from libp2p. From there, bytes pass through these modules:

    sending:   stream -> outbox -> sender -> encrypted_socket (cipher) -> TCP
    receiving: TCP -> encrypted_socket (cipher) -> frames -> connection -> inbox -> stream

`send_buffer` limits the bulk data that waits in the kernel, `keepalive` notices a silent peer, and `errors` has the
ways in which a stream ends.

This package imports nothing else of p2psync, and knows nothing of the swarm's messages.
"""
