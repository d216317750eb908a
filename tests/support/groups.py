"""Groups whose ranks are threads of the test's process. Their sockets and shared memory are real."""

import contextlib
import dataclasses
import secrets
from concurrent.futures import ThreadPoolExecutor

from eagermesh.collectives.algorithms.topology import Limits
from eagermesh.collectives.mesh import Mesh
from eagermesh.collectives.state.member import Member
from eagermesh.core.cluster.encryption import Encryption, token_credentials
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.links.connector import Connector
from eagermesh.links.link import Card
from eagermesh.links.listener import Listener

# With these, arrays of a few hundred bytes are cut into many chunks, and groups of three count as large.
TINY = Limits(
    attached=32,
    attached_beside_windows=16,
    exchanged=128,
    piece=64,
    window_piece=32,
    max_ring_bytes=200,
    chunk=256,
    shortest_piece=48,
    doubled_by_four=1400,
    flat_ranks=2,
    attached_in_large=32,
    shortest_half=8,
)
# And with these, every group has a large one's opening, plans and links.
TINY_AND_LARGE = dataclasses.replace(TINY, mesh_ranks=1)
LARGE = Limits(mesh_ranks=1)


class Unwatched:
    def watch(self, peer, on_silence):
        return lambda: None


class Ranks:
    def __init__(self, groups, pool):
        self.groups, self._pool = groups, pool

    def __getitem__(self, rank):
        return self.groups[rank]

    def submit(self, function, *args, **kwargs):
        return self._pool.submit(function, *args, **kwargs)

    def each(self, function):
        """Runs function(group) on every rank at once."""
        return [future.result() for future in [self.submit(function, group) for group in self.groups]]

    def errors(self, function):
        return [future.exception() for future in [self.submit(function, group) for group in self.groups]]


@contextlib.contextmanager
def thread_ranks(size, transport="auto", limits=None, timeout=20):
    """`transport` may be a list, with one for each rank. "tls" stands for TCP, to a rank that encrypts."""
    token = secrets.token_hex()
    transports = [transport] * size if isinstance(transport, str) else transport
    credentials = [token_credentials(token) if its == "tls" else None for its in transports]
    connectors = [Connector(token, its.replace("tls", "tcp"), None, Encryption(token)) for its in transports]
    with ThreadPoolExecutor(4 * size) as pool, contextlib.ExitStack() as cleanup:
        listeners = [
            cleanup.enter_context(contextlib.closing(Listener("127.0.0.1", token, 0, tls))) for tls in credentials
        ]
        meshes = [
            cleanup.enter_context(contextlib.closing(Mesh(listener, connector, Unwatched(), limits)))
            for listener, connector in zip(listeners, connectors, strict=True)
        ]
        members = [
            Member(f"/job:worker/replica:0/task:{rank}", Card("127.0.0.1:0", listener.port, listener.incarnation))
            for rank, listener in enumerate(listeners)
        ]
        forming = [
            pool.submit(mesh.form_group, "test", members, rank, Deadline(timeout), timeout)
            for rank, mesh in enumerate(meshes)
        ]
        yield Ranks([future.result() for future in forming], pool)
