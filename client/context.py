"""A client's view of a cluster."""

from eagermesh.client.joining import join
from eagermesh.collectives.group import Group
from eagermesh.core.cluster import ServerDef


class Context:
    def enable_collective_ops(
        self, server_def: ServerDef | None = None, *, startup_timeout: float | None = None
    ) -> Group:
        """Starts this task's server and forms the group of all tasks. Closing either closes both."""
        self._membership = join(server_def, startup_timeout)
        self._membership.group._on_close(self._membership.close)
        return self._membership.group
