"""The hypercube along whose edges a large group moves its data, so that a rank needs few links.

Its *corners* are numbered like ranks, and two are joined at *level* k if their numbers differ in bit k alone. The
corners that agree above their lowest k bits are a *block* of level k. A block's ranks are a subtree of the reduction
tree. Where the group's size is no power of two, the last corners have no rank of their own. Each is then played by the
rank across the top level, which relays for it.
"""


class Cube:
    def __init__(self, size: int) -> None:
        self.size = size
        self.levels = (size - 1).bit_length()
        self.half = (1 << self.levels) // 2

    def player(self, corner: int) -> int:
        return corner if corner < self.size else corner - self.half

    def corners_of(self, rank: int) -> list[int]:
        """In this order at both ends of a link, so that what two pairs of corners send on it does not cross."""
        return [rank, rank + self.half] if rank < self.half and rank + self.half >= self.size else [rank]

    def edges_of(self, rank: int, level: int) -> list[tuple[int, int, int]]:
        """Each of the rank's corners, the corner across the level, and its player, if that is another rank."""
        across = ((corner, corner ^ 1 << level) for corner in self.corners_of(rank))
        return [(corner, other, peer) for corner, other in across if (peer := self.player(other)) != rank]

    def ranks_in(self, corner: int, level: int) -> range:
        """Those of the corner's block, which may have none."""
        first = corner >> level << level
        return range(min(first, self.size), min(first + (1 << level), self.size))

    def reversed(self, corner: int) -> int:
        """The corner whose bits are this one's, back to front."""
        return int(f"{corner:0{self.levels}b}"[::-1], 2)


def partners_of(size: int, rank: int) -> list[int]:
    """The rank's peers along the edges: one for each level if the size is a power of two, or else fewer than two."""
    cube = Cube(size)
    return sorted({peer for level in range(cube.levels) for _, _, peer in cube.edges_of(rank, level)})
