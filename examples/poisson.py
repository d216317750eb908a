"""Solves -Δu = f on the unit square, with u = 0 on the edge, by conjugate gradients. Each task owns a band of rows.

eagermesh run -n 4 examples/poisson.py
"""

import numpy as np

import eagermesh as em

POINTS = 101  # inside the square, each way
SPACING = 1 / (POINTS + 1)
TOLERANCE = 1e-10


def source(x, y):
    return 100 * np.exp(-50 * ((x - 0.3) ** 2 + (y - 0.6) ** 2))


def minus_laplacian(world, u):
    """The five-point stencil. It needs one row, the halo, from the band above and one from the band below."""
    above = world.rank - 1 if world.rank > 0 else None
    below = world.rank + 1 if world.rank < world.size - 1 else None
    padded = np.pad(u, 1)
    world.sendrecv(u[0], dst=above, src=below, out=padded[-1, 1:-1])
    world.sendrecv(u[-1], dst=below, src=above, out=padded[0, 1:-1])
    return (4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]) / SPACING**2


def dot(world, a, b):
    return world.all_reduce(float(np.vdot(a, b)))


def conjugate_gradients(world, f):
    u, residual, direction = np.zeros_like(f), f.copy(), f.copy()
    squared = initial = dot(world, residual, residual)
    steps = 0
    # Every rank gets the same bits from all_reduce, so all leave the loop together.
    while squared > TOLERANCE**2 * initial:
        applied = minus_laplacian(world, direction)
        distance = squared / dot(world, direction, applied)
        u += distance * direction
        residual -= distance * applied
        previous, squared = squared, dot(world, residual, residual)
        direction = residual + squared / previous * direction
        steps += 1
    return u, steps


with em.init() as world:
    axis = np.arange(1, POINTS + 1) * SPACING
    own_rows = np.array_split(axis, world.size)[world.rank]
    band, steps = conjugate_gradients(world, source(axis, own_rows[:, None]))
    solution = world.gather(band)
    if world.rank == 0:
        print(f"{POINTS} x {POINTS} points on {world.size} tasks: {steps} steps, peak {solution.max():.6f}")
