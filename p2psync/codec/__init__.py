"""Weights as bits: segments, frames and patches. Nothing here knows about torch or the network."""
