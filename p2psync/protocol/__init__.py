"""What nodes say to each other, and what a node decides. No I/O, no clock and no randomness of its own."""
