"""Spans of an array, one for each rank, and the turns in which a plan works through them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from eagermesh.collectives.algorithms.plan import CACHE_LINE, Plan


class Span(NamedTuple):
    offset: int
    size: int


def end_to_end(sizes: Iterable[int]) -> list[Span]:
    return [Span(start, stop - start) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def even_slices(size: int, count: int) -> list[Span]:
    """Cut between cache lines, since two ranks that wrote to one line would fight over it."""
    lines = -(-size // CACHE_LINE)
    cuts = [min(size, lines * position // count * CACHE_LINE) for position in range(count + 1)]
    return [Span(start, stop - start) for start, stop in itertools.pairwise(cuts)]


def turns(plan: Plan, slices: Sequence[Span], piece: int, period: int = 1) -> Iterator[list[Span]]:
    """The next piece of every slice, for each turn that the caller must write into the plan.

    While all pieces are whole, the second `period` turns stand for the rest, and become the plan's loop.
    """
    repeats = max(0, min(size for _, size in slices) // piece - 2 * period) // period
    skipped = repeats * period * piece
    for turn, start in enumerate(range(0, max(size for _, size in slices) - skipped, piece)):
        if turn == period:
            first_step = len(plan.steps)
        yield [Span(offset + start, max(0, min(piece, size - skipped - start))) for offset, size in slices]
        if repeats and turn == 2 * period - 1:
            plan.repeat_since(first_step, repeats, period * piece)
