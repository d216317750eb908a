"""Connections between two processes, which know nothing of ranks or groups.

A `Connector` opens a `Link` to a task's `Listener`, over the best of the `transports` that works, and both ends prove
the token. A link is a blocking socket, and `securing` puts `tls` around it if the listener encrypts.
Where speed matters, it is turned into a `Lane`.

It may import `native` and `core`.
"""
