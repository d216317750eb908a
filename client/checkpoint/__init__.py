"""Saving and restoring state."""
