"""Tapes, forward accumulators, and the gradient of each op."""
