"""What a node keeps: its home on disk, its weights in shared memory, and checkpoint folders."""
