"""One step of a client's work on sharded tensors. The values are integers, so every result has NumPy's bits."""

import random

import numpy as np

import eagermesh as em
from tests.support.reference import assert_same_bits

ROWS = [7, 300, 20_000, 150_000]
COLUMNS = 6


def centred_squares(xp, x, k):
    return xp.sum((x - xp.max(x, axis=0)) ** 2, axis=0)


# Each takes the array namespace, the table, and a small number that differs between steps.
CALLS = [
    lambda xp, x, k: xp.sum(x + k, axis=0),
    lambda xp, x, k: x.T @ (x + k),
    lambda xp, x, k: xp.sort(x[:, k % COLUMNS]),
    lambda xp, x, k: xp.roll(x, k, axis=0),
    lambda xp, x, k: xp.cumulative_sum(x - k, axis=0),
    lambda xp, x, k: xp.argmax(x % (k + 1), axis=0),
    lambda xp, x, k: x[x[:, k % COLUMNS] % x.shape[0]],
    lambda xp, x, k: xp.flip(x, axis=0) * x + k,
    centred_squares,
]


class Table:
    def __init__(self, workers, label):
        choose = random.Random(label)
        self.workers, self.mesh = workers, em.ShardedDevice(workers)
        self.values = np.random.default_rng(choose.getrandbits(64)).integers(0, 1 << 20, (choose.choice(ROWS), COLUMNS))
        self.tensor = em.asarray(self.values, device=self.mesh)
        self._traced = em.function(lambda x: centred_squares(em, x, 0))

    def work(self, label):
        """Issues several calls before it reads any, so that a fault finds ops in flight."""
        choose = random.Random(label)
        calls, k = choose.choices(CALLS, k=3), choose.randrange(100)
        x = self.mesh.reshard(self.tensor, choose.choice([0, 0, 0, 1]))
        results = [call(em, x, k) for call in calls] + [self._traced(self.tensor)]
        for call, result in zip([*calls, centred_squares], results, strict=True):
            note = f"wrong result: call {CALLS.index(call)} on {len(self.values)} rows, in {label}"
            assert_same_bits(result.numpy(), call(np, self.values, k), note)
