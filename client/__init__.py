"""Contexts, tensors and the functions on them."""
