"""What must be true of a job's record. Tasks check their results themselves, and the job notices a hang."""

import re
from collections import Counter

_SILENT_TASK = re.compile(r"task:(\d+)[^/]*: it has stopped answering")  # as a rank says it, and as a client does


def false_alarm(episode):
    """The first error for a healthy task that a busy machine kept silent for the heartbeat timeout, if any."""
    for event in _of(episode.events, "lost"):
        if (silent := _SILENT_TASK.search(event.error)) and int(silent[1]) not in _may_blame(episode, event.task):
            return event.error
    return None


def check_episode(episode, size):
    """Those that lost someone named the right task, and went on without it if and only if they could."""
    struck = {*episode.killed, *episode.cut_off}
    losses = _of(episode.events, "lost")
    for event in losses:
        assert event.lost and set(event.lost) <= _may_blame(episode, event.task), (
            f"wrong blame: task {event.task} named tasks {event.lost} after a {episode.kind} of {sorted(struck)}"
        )
    for event in _of(episode.events, "aborted"):
        assert episode.interrupted, f"task {event.task} was aborted by a {episode.kind}: {event.error}"
    _check_interrupts(episode)
    for settled in _of(episode.events, "settled"):
        first_struck = set(episode.killed[:1]) if episode.kind == "kill during rejoin" else struck
        others = [task for task in range(size) if task not in first_struck]
        told = losses if struck else _of(episode.events, "aborted") + _of(episode.events, "interrupted")
        unaware = set(others) - {event.task for event in told}
        error = "PeerLostError" if struck else "AbortedError"
        assert not unaware, f"the {episode.kind} raised no {error} on tasks {sorted(unaware)}"
        expected = others if episode.can_shrink else []
        assert settled.working == expected or episode.can_shrink is None, (
            f"tasks {settled.working} went on after a {episode.kind}, not {expected}"
        )


def check_driven_episode(episode):
    """The client was told of the worker that it lost, and of no other loss."""
    struck, losses = episode.killed + episode.cut_off, _of(episode.events, "lost")
    assert losses or not struck, f"the {episode.kind} raised no PeerLostError"
    for event in losses:
        assert any(re.search(rf"task:{task}\b", event.error) for task in struck), (
            f"wrong blame: after a {episode.kind} of {struck}, {event.error}"
        )
    _check_interrupts(episode)


def check_transports(events, layout):
    """The job used the links that it was meant to try."""
    used = {transport for event in _of(events, "linked") for transport in event.transports}
    between_hosts = "tls" if layout.encrypts else "tcp"
    wanted = {"auto": between_hosts if layout.placement else "shm", "tcp": between_hosts}.get(layout.transport)
    assert (wanted or layout.transport) in used, f"a job of {layout} used only {sorted(used)}"


def check_generations(events):
    """Members agree on their group, and the groups that did any work form one line of descent."""
    groups, dead, pids = {}, set(), {}
    for event in _of(events, "formed"):
        first = groups.setdefault(event.key, event)
        for fact in ("generation", "members", "joined"):
            assert getattr(event, fact) == getattr(first, fact), f"members disagree on {fact}: {first} and {event}"
        assert event.members == sorted(event.members) and event.members[event.rank] == event.task, (
            f"ranks are out of order: {event}"
        )
        pids[event.key, event.task] = event.pid
    reports = Counter(event.key for event in sorted(_of(events, "reduced"), key=lambda event: event.time))
    # A single report is not a group at work. A task that wakes after the others have moved on may still finish
    # the all-reduce to which they all contributed while it was frozen.
    worked = [key for key, count in reports.items() if count > 1 or len(groups[key].members) == 1]
    generations = [groups[key].generation for key in worked]
    assert generations == sorted(set(generations)), f"two groups carried on: generations {generations} did work"
    parents = [groups[key].parent for key in worked if groups[key].how == "shrink"]
    assert len(parents) == len(set(parents)), "two groups carried on from one"
    for event in sorted(events, key=lambda event: event.time):
        if event.kind == "killed":
            dead.add(event.pid)
        elif event.kind == "formed" and event.how == "shrink":
            # A member that never reported the parent may have been killed before it could.
            living = [
                task
                for task in groups[event.parent].members
                if (event.parent, task) in pids and pids[event.parent, task] not in dead
            ]
            assert 2 * len(event.members) > len(living), f"a minority of tasks {living} carried on: {event}"
            assert not event.joined, f"a shrunken group has new ranks: {event}"


def check_leftovers(events):
    for event in _of(events, "closed"):
        assert not event.left, f"task {event.task} left behind {event.left}"


def times_after_kill(episode):
    """Seconds from a lone kill until every survivor had its error, and until each had finished a new all-reduce."""
    (killed,) = _of(episode.events, "killed")
    losses = _of(episode.events, "lost")
    next_reduced = [
        next(
            event.time
            for event in _of(episode.events, "reduced")
            if event.task == loss.task and event.generation > loss.generation
        )
        for loss in losses
    ]
    return max(loss.time for loss in losses) - killed.time, max(next_reduced) - killed.time


def _check_interrupts(episode):
    raised = [event.task for event in _of(episode.events, "interrupted")]
    assert raised == episode.interrupted, f"Ctrl-C for {episode.interrupted} raised KeyboardInterrupt on {raised}"


def _may_blame(episode, task):
    if task in episode.cut_off:
        # It has lost the others. If it was frozen, it may first read that they have lost it.
        others = {event.task for event in _of(episode.events, "began")} - set(episode.cut_off)
        return {task, *episode.killed, *others}
    return {*episode.killed, *episode.cut_off}


def _of(events, kind):
    return [event for event in events if event.kind == kind]
