"""What a trainer or an engine calls. torch is imported only when a tensor is at hand."""
