"""`profile`: what patches would save on the checkpoints of a run."""
