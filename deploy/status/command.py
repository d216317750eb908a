"""`eagermesh status`: finds the jobs that are meant, asks them, and prints what they say."""

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeAlias

from rich.console import Console, Group
from rich.live import Live

from eagermesh.core.cluster import settings
from eagermesh.core.cluster.addresses import checked_address
from eagermesh.core.cluster.spec import read_cluster_file
from eagermesh.core.errors import ConfigError
from eagermesh.deploy.status.asking import SHORTEST_TIMEOUT_SECS, Answer, ask_cluster, ask_from, ask_job
from eagermesh.deploy.status.diagnosis import narrow_waits
from eagermesh.deploy.status.views import JobStatus, as_document, as_text
from eagermesh.server.observe.records import running_jobs

WATCH_PAUSE_SECS = 1.0
SOME_DID_NOT_REPLY = 3

_Ask: TypeAlias = Callable[[], Awaitable[list[Answer]]]


def show_status(target: str | None, watch: bool, as_json: bool, timeout: float, only: bool = False) -> int:
    """Returns the exit status. With `watch`, only an interrupt ends it."""
    if not SHORTEST_TIMEOUT_SECS <= timeout < math.inf:
        raise ConfigError(f"--timeout is {timeout:g}; use a number of seconds from {SHORTEST_TIMEOUT_SECS:g} up")
    if only and not (target and _is_address(target)):
        raise ConfigError("--only asks one task; give its HOST:PORT")
    ask = None if target is None else _asker(target, timeout, only)
    console = Console(soft_wrap=True)
    with asyncio.Runner() as runner:

        def looks() -> Iterator[list[JobStatus]]:
            yield runner.run(_look(ask, timeout))
            while watch:
                time.sleep(WATCH_PAUSE_SECS)
                yield runner.run(_look(ask, timeout))

        if watch and console.is_terminal and not as_json:
            with Live(console=Console(), auto_refresh=False) as live:
                for jobs in looks():
                    live.update(Group(*as_text(jobs)), refresh=True)
        for jobs in looks():
            if not jobs and not watch:
                raise ConfigError(
                    "found no job of `eagermesh run` or `up` by this user on this machine; "
                    "give a cluster file, or one task's HOST:PORT"
                )
            if as_json:
                print(json.dumps(as_document(jobs), indent=None if watch else 2), flush=True)
            else:
                console.print(*as_text(jobs), sep="\n", end="\n\n" if watch else "\n")
    return 0 if all(job.all_replied for job in jobs) else SOME_DID_NOT_REPLY


def _is_address(target: str) -> bool:
    return not os.path.exists(target) and bool(re.fullmatch(r"(\w+://)?[^/]*:\d*/?", target))


def _asker(target: str, timeout: float, only: bool) -> _Ask:
    if _is_address(target):
        address = checked_address(target, "the address")
        return partial(ask_from, address, _recorded_token(address) or settings.token(), timeout, only)
    spec, token = read_cluster_file(target)
    return partial(ask_cluster, spec.tasks, token or settings.token(), timeout)


def _recorded_token(address: str) -> str | None:
    """A launcher makes up its job's token, which the user therefore cannot give."""
    if settings.token():
        return None
    return next((job.token for job in running_jobs() for task in job.tasks if job.locate(task)[0] == address), None)


async def _look(ask: _Ask | None, timeout: float) -> list[JobStatus]:
    if ask:
        found = [JobStatus(await ask())]
    else:
        jobs = running_jobs()
        found = list(map(JobStatus, await asyncio.gather(*(ask_job(job, timeout) for job in jobs)), jobs))
    for status in found:
        narrow_waits(status.answers)
    return found
