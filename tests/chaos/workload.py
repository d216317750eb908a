"""One step of a rank's work. Every rank can compute every rank's inputs, and so checks each result by itself."""

import random

import numpy as np

from eagermesh.core.dtypes import bfloat16
from tests.support.reference import OPS, assert_same_bits, awkward_values, reduced

DTYPES = ["f4", "f4", "f8", "f2", bfloat16, "i1", "i4", "u8", "c8"]
# On each side of the sizes at which the algorithm changes.
LENGTHS = [0, 1, 7, 300, 5_000, 40_000, 300_000, 2_000_000]
_PERIOD = 1009
_MOST_IN_ALL = 60_000_000  # elements that the ranks hold between them after an all-gather


class Step:
    """`label` is the same on all ranks and differs between steps and generations, and so do the values."""

    def __init__(self, world, label):
        self.world, self.label = world, label
        self.rank, self.ranks = world.rank, range(world.size)
        choose = random.Random(label)
        self.call = choose.choice(CALLS)
        self.dtype, self.op = choose.choice(DTYPES), choose.choice(OPS)
        lengths = [length for length in LENGTHS if length * world.size**2 <= _MOST_IN_ALL]
        self.length = choose.randint(0, 3) + choose.choice(lengths) if choose.random() < 0.95 else 0
        self.root, self.shared = choose.choice(self.ranks), choose.random() < 0.3
        # Inputs repeat a short pattern, so that ranks spend their time in calls and not in making and checking them.
        self.patterns = awkward_values(np.random.default_rng(choose.getrandbits(64)), self.dtype, (world.size, _PERIOD))

    def run(self):
        self.call(self)

    def values(self, rank):
        return self.spread(self.patterns[rank])

    def spread(self, pattern):
        return np.tile(pattern, self.length // _PERIOD + 1)[: self.length]

    def own(self):
        if not self.shared:
            return self.values(self.rank)
        x = self.world.empty(self.length, self.dtype)
        x[:] = self.values(self.rank)
        return x

    def reduction(self, op=None):
        return self.spread(reduced(list(self.patterns), op or self.op))

    def check(self, got, expected):
        note = f"wrong result: {self.call.__name__} of {self.length} {np.dtype(self.dtype)}, {self.op}, in {self.label}"
        assert_same_bits(got, expected, note)


def all_reduce(step):
    step.check(step.world.all_reduce(step.own(), step.op), step.reduction())


def all_reduce_in_place(step):
    x = step.own()
    step.world.all_reduce(x, out=x)
    step.check(x, step.reduction("sum"))


def all_reduce_of_a_container(step):
    got = step.world.all_reduce({"all": step.own(), "few": [step.patterns[step.rank]]}, step.op)
    step.check(got["all"], step.reduction())
    step.check(got["few"][0], reduced(list(step.patterns), step.op))


def all_reduce_in_the_background(step):
    name = "named" if step.root % 2 else None
    step.check(step.world.background.all_reduce(step.own(), step.op, name=name).result(), step.reduction())


def reduce(step):
    got = step.world.reduce(step.own(), step.op, root=step.root)
    if step.rank == step.root:
        step.check(got, step.reduction())


def reduce_scatter(step):
    got = step.world.reduce_scatter(step.own(), step.op)
    step.check(got, np.array_split(step.reduction(), len(step.ranks))[step.rank])


def broadcast(step):
    step.check(step.world.broadcast(step.own() if step.rank == step.root else None, step.root), step.values(step.root))


def all_gather(step):
    step.check(step.world.all_gather(step.own()), np.concatenate([step.values(rank) for rank in step.ranks]))


def all_to_all(step):
    got = step.world.all_to_all(np.array_split(step.own(), len(step.ranks)))
    for rank in step.ranks:
        step.check(got[rank], np.array_split(step.values(rank), len(step.ranks))[step.rank])


def sendrecv(step):
    dst, src = ((step.rank + sign * step.root) % len(step.ranks) for sign in (1, -1))
    step.check(step.world.sendrecv(step.own(), dst, src), step.values(src))


def send_across_a_barrier(step):
    """A fault strands these messages, and a later generation that received one would find the wrong values."""
    step.world.send(step.own(), (step.rank + 1) % len(step.ranks))
    step.world.barrier()
    src = (step.rank - 1) % len(step.ranks)
    step.check(step.world.recv(src), step.values(src))


CALLS = [
    *[all_reduce, all_reduce_in_place] * 2,
    all_reduce_of_a_container,
    all_reduce_in_the_background,
    reduce,
    reduce_scatter,
    broadcast,
    all_gather,
    all_to_all,
    sendrecv,
    send_across_a_barrier,
]
