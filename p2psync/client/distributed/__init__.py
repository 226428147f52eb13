"""Models that are spread over the ranks of a torch.distributed job."""
