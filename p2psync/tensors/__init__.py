"""Live torch tensors: capturing their changes, and writing changes into them."""
