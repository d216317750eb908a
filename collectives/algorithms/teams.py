"""Who holds which part of an array between the stages of an algorithm.

A *team* holds one whole array, cut into a slice for each member. A *merge* reduces the arrays of some teams into
that of their union. Its teams are subtrees of the one reduction tree, which is why every algorithm gives the same
bits. A *spread* copies finished values from one team to another. In a *swap*, two teams each reduce both arrays and
keep their own slices. That moves the same values as a merge and a spread back, in one round where those take two.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple


class Team:
    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = tuple(ranks)  # in the order of their slices
        self.position = {rank: position for position, rank in enumerate(self.ranks)}

    def slice_of(self, rank: int, count: int) -> range:
        position, size = self.position[rank], len(self.ranks)
        return range(count * position // size, count * (position + 1) // size)

    def holders(self, wanted: range, count: int) -> Iterator[tuple[int, range]]:
        """Who holds which part of the wanted elements."""
        size = len(self.ranks)
        first = bisect.bisect_right(range(size), wanted.start, key=lambda position: count * position // size) - 1
        for rank in self.ranks[first:]:
            held = self.slice_of(rank, count)
            if held.start >= wanted.stop:
                return
            if part := range(max(held.start, wanted.start), min(held.stop, wanted.stop)):
                yield rank, part


class Merge(NamedTuple):
    parts: Sequence[Team]  # in rank order
    depths: Sequence[int]  # of each part, below the union
    union: Team  # holds the result; in a swap, it is one of the two parts
    twin: Team | None = None  # in a swap, the other part


class Spread(NamedTuple):
    source: Team
    target: Team


def _halves(ranks: range) -> tuple[range, range]:
    half = 1 << (len(ranks) - 1).bit_length() - 1
    return ranks[:half], ranks[half:]


def subtrees(ranks: range, fits: Callable[[range], bool], depth: int = 0) -> list[tuple[range, int]]:
    """The largest subtrees of the reduction tree that fit, left to right, each with its depth."""
    if len(ranks) == 1 or fits(ranks):
        return [(ranks, depth)]
    return [subtree for half in _halves(ranks) for subtree in subtrees(half, fits, depth + 1)]


def leaf_depths(size: int) -> list[int]:
    return [depth for _, depth in subtrees(range(size), lambda _: False)]


def merge_levels(size: int, levels: Sequence[Callable[[range], bool]]) -> list[list[Merge]]:
    """One stage for each level that joins anything. A level says which subtrees are one team after it."""
    teams = {range(rank, rank + 1): Team([rank]) for rank in range(size)}
    stages = []
    for fits in [*levels, lambda _: True]:
        merges = {}
        for ranks, _ in subtrees(range(size), fits):
            parts, depths = zip(*subtrees(ranks, teams.__contains__), strict=True)
            members = [teams[part] for part in parts]
            merges[ranks] = Merge(members, depths, _interleave(members))
        if len(merges) < len(teams):
            stages.append(list(merges.values()))
            teams = {ranks: merge.union for ranks, merge in merges.items()}
    return stages


def as_swap(merge: Merge) -> list[Merge]:
    """Turns a merge of two parts into one for each part, which reduces both arrays into its own slices."""
    left, right = merge.parts
    return [merge._replace(union=left, twin=right), merge._replace(union=right, twin=left)]


def _interleave(teams: Sequence[Team]) -> Team:
    """Gives each rank a slice within its old one, where sizes allow, so that it keeps what it can."""
    middles = {rank: (position + 0.5) / len(team.ranks) for team in teams for rank, position in team.position.items()}
    return Team(sorted(middles, key=middles.__getitem__))
