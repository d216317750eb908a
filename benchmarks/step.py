"""One client trains a small network on one worker with one library, and prints the microseconds that a step takes.

python -m benchmarks.step LIBRARY PORT
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.remote_ops import Figures, eagermesh_worker, report_and_exit, tensorflow_worker, timed_calls

ROWS, FEATURES, HIDDEN, OUTPUTS = 128, 64, 128, 10
LEARNING_RATE = 0.1
CHECKED_STEPS = 3


def problem() -> list[np.ndarray]:
    """The batch, its targets, and each layer's first weights."""
    generator = np.random.default_rng(0)
    shapes = [(ROWS, FEATURES), (ROWS, OUTPUTS), (FEATURES, HIDDEN), (HIDDEN, OUTPUTS)]
    return [generator.normal(0, 1 / 8, shape).astype("f4") for shape in shapes]


def expected_losses() -> list[float]:
    batch, targets, first, second = (array.astype("f8") for array in problem())
    losses = []
    for _ in range(CHECKED_STEPS):
        hidden = np.tanh(batch @ first)
        residual = hidden @ second - targets
        losses.append(np.mean(residual**2))
        descent = LEARNING_RATE * 2 * residual / residual.size
        first -= batch.T @ (descent @ second.T * (1 - hidden**2))
        second -= hidden.T @ descent
    return losses


def new_step(library: Any, upload: Callable[[np.ndarray], Any], mean: Callable[[Any], Any]) -> Callable[[], Any]:
    batch, targets, *initial = map(upload, problem())
    first, second = layers = [library.Variable(weights) for weights in initial]

    def step() -> Any:
        with library.GradientTape() as tape:
            residual = library.tanh(batch @ first) @ second - targets
            loss = mean(residual * residual)
        for layer, slope in zip(layers, tape.gradient(loss, layers), strict=True):
            layer.assign_sub(LEARNING_RATE * slope)
        return loss

    return step


def median_microseconds(step: Callable[[], Any]) -> float:
    """The first steps are not timed, and must give NumPy's losses. The timed ones must lower the loss further."""
    losses = [step().numpy() for _ in range(CHECKED_STEPS)]
    seconds, last = timed_calls(lambda: step().numpy())
    if not (np.allclose(losses, expected_losses(), rtol=1e-4, atol=0) and last < losses[-1]):
        raise RuntimeError("the library gave a wrong result")
    return statistics.median(seconds) * 1e6


def figures(library: Any, upload: Callable[[np.ndarray], Any], mean: Callable[[Any], Any]) -> Figures:
    return {
        "eager step": median_microseconds(new_step(library, upload, mean)),
        "traced step": median_microseconds(library.function(new_step(library, upload, mean))),
    }


def with_eagermesh(_: str) -> Figures:
    with eagermesh_worker() as em:
        return figures(em, em.asarray, em.mean)


def with_tensorflow(port: str) -> Figures:
    with tensorflow_worker(port) as tf:
        return figures(tf, tf.identity, tf.reduce_mean)


if __name__ == "__main__":
    report_and_exit({"eagermesh": with_eagermesh, "tensorflow": with_tensorflow}[sys.argv[1]](sys.argv[2]))
