"""The faults of a job that one client drives. Like those of a group, each begins with the whole job at work."""

import time
from dataclasses import replace

from tests.chaos import checks
from tests.chaos.job import CLIENT


def kill_of_a_worker(job, episode, rng):
    episode.killed.append(victim := rng.choice(job.tasks))
    job.kill(victim)
    _await_survivors(job, episode, victim)
    job.start(victim)


def long_freeze_of_a_worker(job, episode, rng):
    episode.cut_off.append(victim := rng.choice(job.tasks))
    job.freeze(victim)
    _await_survivors(job, episode, victim)
    job.wake(victim)


def brief_freeze_of_either(job, episode, rng):
    job.freeze(victim := rng.choice([CLIENT, *job.tasks]))
    job.pause(rng.uniform(0.01, 0.3))
    job.wake(victim)


def kill_of_the_client(job, episode, rng):
    job.kill(CLIENT)
    job.start(CLIENT)


def ctrl_c_in_the_client(job, episode, rng):
    episode.interrupted.append(CLIENT)
    job.interrupt(CLIENT)


def _await_survivors(job, episode, victim):
    others, since = [task for task in job.tasks if task != victim], time.monotonic()

    def is_settled():
        """A client that has wrongly lost a healthy worker too goes on with fewer."""
        so_far = replace(episode, events=job.events[episode.first_event :])
        return job.is_working(others, since) or checks.false_alarm(so_far)

    job.wait(is_settled, f"the client to go on with workers {others} after a {episode.kind}")


FAULTS = [kill_of_a_worker, long_freeze_of_a_worker, brief_freeze_of_either, kill_of_the_client, ctrl_c_in_the_client]
