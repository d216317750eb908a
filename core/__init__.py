"""Errors, dtypes, names, the cluster description and the op table. Nothing here opens a socket."""
