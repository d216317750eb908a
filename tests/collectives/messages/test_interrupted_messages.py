"""Ctrl-C at seeded random moments in sends, receives, futures and the store."""

import contextlib
import math
import random
import signal

import numpy as np
import pytest

import eagermesh as em
from tests.support.certificates import Authority, environment
from tests.support.processes import run_tasks

LENGTHS = [1, 1, 1, 1, 9, 2000, 10_000, 60_000]


class Interrupts:
    """Raises KeyboardInterrupt from a real signal, wherever in the library it lands, but never in this file."""

    def __init__(self, seed):
        self.count, self._random = 0, random.Random(seed)
        self.latest_secs = 5e-4
        signal.signal(signal.SIGALRM, self._handle)

    def __enter__(self):
        signal.setitimer(signal.ITIMER_REAL, 10 ** self._random.uniform(-6, math.log10(self.latest_secs)))

    def __exit__(self, kind, error, traceback):
        signal.setitimer(signal.ITIMER_REAL, 0)
        return kind is KeyboardInterrupt

    def _handle(self, number, frame):
        if frame.f_code.co_filename != __file__:
            self.count += 1
            raise KeyboardInterrupt


def payload(step):
    return np.full(LENGTHS[step * 7919 % 101 % len(LENGTHS)], step)


def step_of(x):
    """Checks that the message is whole."""
    assert np.array_equal(x, payload(x[0]))
    return int(x[0])


def receive_all(world, interrupts, count):
    if world.rank:
        for step in range(count):
            world.send(payload(step), 0, "other") if step % 16 == 0 else None
            world.send((payload(step),) if step % 5 == 4 else payload(step), 0)
        return
    for step in range(count):
        x, future = None, None
        out = np.empty_like(payload(step)) if step % 5 == 1 else None
        while x is None:
            with interrupts:
                match step % 7:
                    case 0:
                        x = world.recv_any()[1]
                    case 1:
                        future = future or world.background.recv(1, out=out)
                        x = future.result()
                    case 2:
                        future = future or world.background.sendrecv(None, None, 1, out=out)
                        x = future.result()
                    case _:
                        x = world.recv(1, out=out)
        assert step_of(x[0] if step % 5 == 4 else x) == step
    assert [step_of(world.recv(1, "other")) for _ in range(0, count, 16)] == list(range(0, count, 16))


def receive_through_the_shortcut(world, interrupts, count):
    """Short messages that are there already, with nothing stored before them."""
    interrupts.latest_secs = 2e-5
    for start in range(0, 4 * count, 50):
        steps, received = range(start, start + 50), []
        for step in steps if world.rank else ():
            world.send(np.full(600, step), 0)
        world.barrier()
        while not world.rank and len(received) < len(steps):
            with interrupts:
                while len(received) < len(steps):
                    received.append(world.recv(1, timeout=20))
        assert world.rank or [x[0] for x in received] == list(steps)


def send_all(world, interrupts, count):
    """An interrupted send arrives whole or not at all, and disturbs no other."""
    if world.rank:
        arrived = []
        while not isinstance(x := world.recv(0), dict):
            arrived.append(step_of(x))
        assert arrived == sorted(set(arrived)) and set(x["returned"]) <= set(arrived)
        return
    returned = []
    for step in range(count):
        x = payload(step)
        with interrupts:
            world.background.send(payload(step), 1).result() if step % 4 == 0 else world.send(x, 1)
            returned.append(step)
        x[:] = -1
    world.send({"returned": returned}, 1)


def exchange_all(world, interrupts, count):
    if world.rank:
        for step in range(count):
            world.send(payload(step), 0)
        while not isinstance(x := world.recv(0), dict):
            step_of(x)
        return
    for step in range(count):
        received = None
        while received is None:
            x = payload(step)
            with interrupts:
                received = world.sendrecv(x, 1, 1)
            x[:] = -1
            if received is None and step % 2:  # or a long exchange might be interrupted for ever
                received = world.recv(1)
            elif received is None:
                with contextlib.suppress(em.DeadlineError):
                    received = world.recv(1, timeout=0)
        assert step_of(received) == step
    world.send({}, 1)


def use_store(world, interrupts, count):
    store = world.store
    for step in range(0 if world.rank else count // 4):
        with interrupts:
            store.set(f"a/{step % 7}", step, overwrite=True)
            store.list("a")
            store.delete("a" if step % 3 else "a/1")
        with interrupts:
            store.try_get("a/0")
        with interrupts, contextlib.suppress(em.DeadlineError):
            store.get("never", timeout=0.005)
        if step % 16 == 0:
            store.set("b", step, overwrite=True)
            assert store.get("b") == step


def be_interrupted(scenarios, count):
    world = em.init()
    world.timeout, counts = 30, []
    for seed, scenario in enumerate(scenarios):
        interrupts = Interrupts(seed)
        scenario(world, interrupts, count)
        world.barrier()
        counts.append(interrupts.count)
    return counts


MESSAGES = [receive_through_the_shortcut, receive_all, send_all, exchange_all]


def test_no_interrupt_loses_a_message_or_wedges_a_call():
    assert sum(run_tasks(be_interrupted, 2, [*MESSAGES, use_store], 60)[0])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["shm", "tcp", "python", "tls", "python with tls"])
def test_thousands_of_interrupted_messages(engine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['eagermesh.native.extension'] = None\n")
    env = {"PYTHONPATH": str(tmp_path)} if "python" in engine else {"EAGERMESH_TRANSPORT": engine.replace("tls", "tcp")}
    with environment(Authority(tmp_path).issue() if "tls" in engine else {}):
        assert sum(run_tasks(be_interrupted, 2, MESSAGES, 1500, env=env, timeout=110)[0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_thousands_of_interrupted_calls_to_the_store(size):
    assert all(run_tasks(be_interrupted, size, [use_store], 2000, timeout=110)[0])
