"""The facts about a group that decide its algorithms. Every rank holds the same ones."""

from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Limits:
    """The sizes at which algorithms change. Tests shrink them, so that small arrays take every path."""

    attached: int = 128 << 10  # bytes that a rank may receive with the opening
    attached_per_rank: int = 1 << 10  # and send, on one host, where a further round costs little in a small group
    attached_beside_windows: int = 256  # bytes of a reduction that are attached although there are windows
    exchanged: int = 24 << 10  # and that a rank may copy to all its windows, so that the reduction takes one round
    attached_in_large: int = 16 << 10  # and receive in a large group, whose other plans need not bring it every value
    piece: int = 1 << 20  # bytes for one peer in one round of a pipeline
    window_piece: int = 128 << 10  # the same through windows, where it should stay in the second-level cache
    max_ring_bytes: int = 64 << 10  # up to here, two copies through a ring beat a system call that pins every page
    chunk: int = 4 << 20  # bytes of the array in one round of a pipeline
    shortest_piece: int = 32 << 10  # below this, fewer messages matter more than fewer rounds
    doubled_by_four: int = 1 << 20  # bytes up to which 4 ranks all-reduce by doubling; above it, flat measured faster
    shortest_half: int = 4 << 10  # in a large group, a part of a reduction is not split into shorter ones
    flat_ranks: int = 8  # a group up to this size may send to every peer at once
    mesh_ranks: int = 24  # a group up to this size links every pair, and a larger one only those that it needs


@dataclass(frozen=True, eq=False)
class Topology:
    hosts: tuple[int, ...]  # for each rank, the lowest rank that it shares memory with
    direct: bool = False  # ranks can use each other's arrays, at least those from `empty`
    can_access_peer_memory: bool = False  # they can use ordinary arrays too, by system call
    window: int = 0  # bytes in each window, if every pair has them
    limits: Limits = field(default_factory=Limits)

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def is_large(self) -> bool:
        """Its links open when they are first needed, so it has no windows and no direct plans."""
        return self.size > self.limits.mesh_ranks

    @cached_property
    def ranks_by_host(self) -> dict[int, list[int]]:
        ranks: dict[int, list[int]] = {}
        for rank, host in enumerate(self.hosts):
            ranks.setdefault(host, []).append(rank)
        return ranks

    @property
    def one_host(self) -> bool:
        return len(self.ranks_by_host) == 1

    @property
    def chunk_bytes(self) -> int:
        return min(self.limits.chunk, self.limits.piece * self.size)

    def peers_of(self, rank: int) -> list[int]:
        """Starting after the rank, so that not everyone turns to the same peer first."""
        return [(rank + step) % self.size for step in range(1, self.size)]
