"""Trainers and engines. Each is optional, and imports its framework only when it is used."""

from p2psync.platforms import refuse_windows

refuse_windows()
