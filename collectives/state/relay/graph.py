"""Which ranks of a large group watch each other, and the paths among them. There is no I/O here."""

from collections.abc import Container

from eagermesh.collectives.algorithms.cube import partners_of


def watched_by(size: int, rank: int) -> list[int]:
    """Its partners in collectives, and the ranks on either side. Those form a ring, which is mended as ranks go."""
    return sorted({*partners_of(size, rank), (rank - 1) % size, (rank + 1) % size} - {rank})


def next_in_ring(size: int, rank: int, gone: Container[int]) -> int:
    """The rank itself if no other is left."""
    following = ((rank + step) % size for step in range(1, size))
    return next((peer for peer in following if peer not in gone), rank)


def is_between(first: int, rank: int, last: int, size: int) -> bool:
    """Going up the ring, which is all the way round if the two ends are the same rank."""
    return 0 < (rank - first) % size < ((last - first) % size or size)


def parent_of(rank: int) -> int:
    """In the tree up which a forming group gathers its layout. Rank 0 is the root."""
    return rank & (rank - 1)


def children_of(size: int, rank: int) -> list[int]:
    """A rank's subtree is a run of ranks: itself, and then each child's subtree in turn."""
    span = rank & -rank or size
    return [child for power in range((span - 1).bit_length()) if (child := rank + (1 << power)) < size]
