"""Trainers and engines. Each is optional, and imports its framework only when it is used."""
