"""The two ways in: as a client of a cluster, and as one of its tasks."""

from eagermesh.client.context import Context
from eagermesh.collectives.group import Group
from eagermesh.core.cluster import ServerDef


def init(server_def: ServerDef | None = None, *, startup_timeout: float | None = None) -> Group:
    """Joins this process to its job, and returns the group of all its tasks."""
    return Context().enable_collective_ops(server_def, startup_timeout=startup_timeout)
