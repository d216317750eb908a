"""Traced functions and graphs."""
