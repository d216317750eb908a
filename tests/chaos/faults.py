"""The faults. Each begins with the whole job at work, and says whom it struck; `inflict` makes the job whole again."""

import time
from dataclasses import dataclass, field

from tests.chaos import driven_faults


@dataclass
class Episode:
    kind: str
    killed: list[int] = field(default_factory=list)
    cut_off: list[int] = field(default_factory=list)  # alive, but silent to the others past the heartbeat timeout
    interrupted: list[int] = field(default_factory=list)  # by Ctrl-C
    can_shrink: bool | None = True  # whether the others must carry on without all of those; None if timing decides
    events: list = field(default_factory=list)
    first_event: int = 0  # its position in the job's record


def inflict(job, kind, rng):
    episode = Episode(kind, first_event=len(job.events))
    job.pause(rng.uniform(0, 0.15))
    FAULTS[kind](job, episode, rng)
    job.order("rejoin")
    since = time.monotonic()
    job.wait(lambda: job.is_working(job.tasks, since), f"the whole job to work again after a {kind}")
    job.order("rejoin", given=False)
    episode.events = job.events[episode.first_event :]
    return episode


def kill(job, episode, rng):
    _kill_one(job, episode, rng)
    _await_outcome(job, episode)
    job.start(episode.killed[0])


def kill_during_shrink(job, episode, rng):
    _kill_until_shrinking(job, episode, rng)
    _kill_one(job, episode, rng)
    _await_outcome(job, episode)
    for task in episode.killed:
        job.start(task)


def kill_during_rejoin(job, episode, rng):
    kill(job, episode, rng)
    first = len(job.events)
    job.order("rejoin")
    _await_beginning(job, "init", first)
    job.pause(rng.uniform(0, rng.choice([0.05, 0.3])))
    victim = rng.choice(job.tasks)
    job.kill(victim)
    episode.killed.append(victim)
    job.start(victim)


def brief_freeze(job, episode, rng):
    job.freeze(victim := rng.choice(_others(job, episode)))
    job.pause(rng.uniform(0.01, 0.3))
    job.wake(victim)


def brief_freeze_during_shrink(job, episode, rng):
    _kill_until_shrinking(job, episode, rng)
    brief_freeze(job, episode, rng)
    _await_outcome(job, episode)
    job.start(episode.killed[0])


def long_freeze(job, episode, rng):
    episode.cut_off = [victim := rng.choice(_others(job, episode))]
    job.freeze(victim)
    _await_outcome(job, episode)
    job.wake(victim)
    job.wait(lambda: _is_rejoining(job, victim), "the woken task to find that the others went on without it")


def long_freeze_during_shrink(job, episode, rng):
    _kill_until_shrinking(job, episode, rng)
    long_freeze(job, episode, rng)
    job.start(episode.killed[0])


def ctrl_c(job, episode, rng):
    episode.interrupted.append(victim := rng.choice(job.tasks))
    job.interrupt(victim)
    _await_outcome(job, episode)


def ctrl_c_during_shrink(job, episode, rng):
    episode.interrupted.append(victim := _kill_until_shrinking(job, episode, rng))
    job.interrupt(victim)
    _await_outcome(job, episode)
    job.start(episode.killed[0])


def uneven_partition(job, episode, rng):
    _partition(job, episode, rng, lambda cut_off: 2 * len(cut_off) < job.layout.size)


def even_partition(job, episode, rng):
    episode.can_shrink = False
    _partition(job, episode, rng, lambda cut_off: 2 * len(cut_off) == job.layout.size)


def partition_during_shrink(job, episode, rng):
    episode.can_shrink = None
    _kill_until_shrinking(job, episode, rng)
    _partition(job, episode, rng, lambda cut_off: 2 * len(cut_off) < job.layout.size - 1)
    job.start(episode.killed[0])


def _partition(job, episode, rng, suits):
    placement, living = job.layout.placement, _others(job, episode)
    sides = [{host for host in placement if mask >> host & 1} for mask in range(1 << max(placement) + 1)]
    splits = [(side, [task for task in living if placement[task] in side]) for side in sides]
    side, episode.cut_off = rng.choice([(side, tasks) for side, tasks in splits if tasks and suits(tasks)])
    job.note("partitioned", cut_off=episode.cut_off)
    job.hosts.partition(side)
    _await_outcome(job, episode)
    job.wait(lambda: all(_is_rejoining(job, task) for task in episode.cut_off), "the cut-off tasks to be refused")
    assert job.hosts.heal(), "the partition did not fire: it dropped no packet"
    job.note("healed")


def _kill_until_shrinking(job, episode, rng):
    """Returns the first task to shrink."""
    first = len(job.events)
    _kill_one(job, episode, rng)
    shrinking = _await_beginning(job, "shrink", first)
    job.pause(rng.uniform(0, rng.choice([0.01, 0.1])))
    return shrinking


def _kill_one(job, episode, rng):
    episode.killed.append(rng.choice(_others(job, episode)))
    job.kill(episode.killed[-1])


def _others(job, episode):
    return [task for task in job.tasks if task not in episode.killed + episode.cut_off]


def _is_rejoining(job, task):
    return getattr(job.latest(task), "how", None) == "rejoin" and job.latest(task).kind != "formed"


def _await_beginning(job, how, first):
    def begun():
        return [event.task for event in job.events[first:] if event.kind == "began" and event.how == how]

    job.wait(begun, f"a task to begin {how}()")
    return begun()[0]


def _await_outcome(job, episode):
    """The others work on, or have given up shrinking. Which of those was right is for the checks to say."""
    others, since = _others(job, episode), time.monotonic()

    def is_settled():
        working = [task for task in others if not _is_rejoining(job, task)]
        return not working or job.is_working(working, since)

    job.wait(is_settled, f"tasks {others} to get over a {episode.kind}")
    job.note("settled", working=[task for task in others if not _is_rejoining(job, task)])


FAULTS = {
    fault.__name__.replace("ctrl_c", "Ctrl-C").replace("_", " "): fault
    for fault in (
        kill,
        kill_during_shrink,
        kill_during_rejoin,
        brief_freeze,
        brief_freeze_during_shrink,
        long_freeze,
        long_freeze_during_shrink,
        ctrl_c,
        ctrl_c_during_shrink,
        uneven_partition,
        even_partition,
        partition_during_shrink,
        *driven_faults.FAULTS,
    )
}
