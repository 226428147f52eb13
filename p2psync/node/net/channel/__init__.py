"""Noise transport messages and yamux on the standard wire format, without stock py-libp2p's locks for each frame."""
