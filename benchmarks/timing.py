"""How a rank times calls, whichever library makes them."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SIZES = {"4 B": 4, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}
FUSED_ARRAYS = 500
FUSED_SIZES = {f"{FUSED_ARRAYS} arrays of 1 KiB": FUSED_ARRAYS << 10}
MODEL = "distilbert/distilgpt2"
BATCH_SECS = 0.01
CASE_SECS = 0.3
FEWEST_ROUNDS, MOST_ROUNDS = 3, 9


@dataclass(frozen=True)
class Job:
    """What the ranks are asked to measure, and the file in which rank 0 answers."""

    library: str
    workloads: list[str]
    sizes: dict[str, int]
    refuse_reads: bool
    answer_path: str

    @staticmethod
    def from_command_line() -> "Job":
        return Job(**json.loads(sys.argv[1]))

    def answer(self, figures: dict[str, Any]) -> None:
        Path(self.answer_path).write_text(json.dumps(figures))


@dataclass(frozen=True)
class Case:
    call: Callable[[], object]
    # Makes the call once, on known values.
    is_right: Callable[[], bool]
    # The library's own elementwise maximum over ranks. Waiting in another's would stop this one's progress.
    maximum: Callable[[np.ndarray], np.ndarray]


def take_turns(what: str, *cases: Case) -> list[list[float]]:
    """Each case's microseconds a call, in each round. A round is one batch of every case."""
    _check(what, cases)
    counts = [_calls_in_a_batch(case) for case in cases]
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < FEWEST_ROUNDS or (len(rounds) < MOST_ROUNDS and spent < CASE_SECS):
        seconds = [_batch_seconds(case, count) for case, count in zip(cases, counts, strict=True)]
        rounds.append([batch / count * 1e6 for batch, count in zip(seconds, counts, strict=True)])
        spent += sum(seconds)
    _check(what, cases)
    return [list(column) for column in zip(*rounds, strict=True)]


def paired(what: str, ours: Case, theirs: Case) -> dict[str, float]:
    our_times, their_times = take_turns(what, ours, theirs)
    return {
        "ours": statistics.median(our_times),
        "theirs": statistics.median(their_times),
        "ratio": statistics.median(b / a for a, b in zip(our_times, their_times, strict=True)),
    }


def _check(what: str, cases: tuple[Case, ...]) -> None:
    for position, case in enumerate(cases):
        if case.maximum(np.array([not case.is_right(), 0.0]))[0]:
            sys.exit(f"{what}: {'the other side' if position else 'the library under test'} gave a wrong result")


def _calls_in_a_batch(case: Case) -> int:
    count = 1
    while True:
        seconds = _batch_seconds(case, count)
        if BATCH_SECS / 4 <= seconds < 4 * BATCH_SECS:
            # One lost time slice must not pass for a slow call, whose batches would be too short to trust.
            seconds = min(seconds, _batch_seconds(case, count))
        if seconds >= BATCH_SECS / 4:
            return max(1, round(count * BATCH_SECS / seconds))
        count *= 4


def _batch_seconds(case: Case, count: int) -> float:
    """From the first rank's start to the last rank's finish. On one host, all read the same clock."""
    call = case.call
    if count > 1:
        call()  # the other case has had the caches
    case.maximum(np.zeros(2))
    start = time.monotonic()
    for _ in range(count):
        call()
    end = time.monotonic()
    return float(case.maximum(np.array([-start, end])).sum())
