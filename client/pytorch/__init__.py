"""eagermesh as a backend of torch.distributed."""
