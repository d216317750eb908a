"""Ctrl-C at seeded random moments of a context's blocking calls: the next call works, and nothing is lost."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import eagermesh as em
from tests.support.processes import wait_until
from tests.support.workers import LOCAL, T0, spoiled

pytestmark = [
    # Python discards an interrupt that lands in a weak reference's callback, and reports it this way.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)]),
    pytest.mark.timeout(120, method="thread"),  # the usual method needs the timer that these tests use
]
everywhere = pytest.mark.parametrize("device", [LOCAL, T0], ids=["here", "on a worker"])


@pytest.fixture(scope="module")
def cluster():
    with em.LocalCluster(1) as cluster:
        yield cluster


@pytest.fixture
def ctx(cluster):
    with em.connect(cluster, config={"op_timeout": 30}) as context:
        yield context


class CtrlC:
    """A real signal, which counts only while eagermesh's code runs. The test's own bookkeeping is never cut short."""

    def __init__(self):
        self._random, self.count = random.Random(7), 0
        self._is_armed = self._has_struck = False

    def during(self, call, longest=1e-3):
        """Repeats the call until it is interrupted, or its interrupt has been and gone."""
        self._is_armed, self._has_struck = True, False
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + self._random.random() * longest)
        try:
            while not self._has_struck:
                call()
                # If another thread got the signal, Python 3.11 runs the handler only when this one next takes the GIL.
                # A call with nothing left to do never releases it, so send another signal.
                if not signal.getitimer(signal.ITIMER_REAL)[0]:
                    signal.setitimer(signal.ITIMER_REAL, 1e-4)
        except KeyboardInterrupt:
            self.count += 1
        finally:
            self._is_armed = False

    def strike(self, number, frame):
        if self._is_armed and frame.f_code.co_filename == __file__:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + self._random.random() * 1e-4)
        elif self._is_armed:
            self._has_struck = True
            signal.setitimer(signal.ITIMER_REAL, 10)  # again, in case Python discards this one and the call blocks
            raise KeyboardInterrupt


@pytest.fixture
def ctrl_c(rounds):
    interrupter = CtrlC()
    handler = signal.signal(signal.SIGALRM, interrupter.strike)
    yield interrupter
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, handler)
    assert interrupter.count > rounds // 2


def held_back(ctx, x):
    with em.Executor(max_in_flight=2):
        x + 1


CALLS = {
    "numpy": lambda ctx, x: (x + 1).numpy(),
    "a large fetch and upload": lambda ctx, x: (x[0] + np.ones(20_000)).numpy(),
    "numpy_async": lambda ctx, x: (x + 1).numpy_async().result(30),
    "sync": lambda ctx, x: (x + 1, ctx.sync()),
    "stats": lambda ctx, x: ctx.stats(),
    "back-pressure": held_back,
    "publish and lookup": lambda ctx, x: (ctx.publish("x", x), ctx.lookup("x"), ctx.unpublish("x")),
    "a shared variable": lambda ctx, x: em.Variable(x, shared_name="v").assign_add(x),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_next_call_works(ctx, ctrl_c, rounds, call):
    x = em.asarray([1, 2], device=T0)
    for n in range(rounds):
        ctrl_c.during(lambda: CALLS[call](ctx, x))
        assert (x + n).numpy().tolist() == [1 + n, 2 + n]
        ctx.sync()


@everywhere
def test_an_update_happens_whole_or_not_at_all(ctx, ctrl_c, rounds, device):
    v, done = em.Variable([0, 0], device=device), []
    for _ in range(rounds):
        ctrl_c.during(lambda: (v.assign_add([1, 2]), done.append(1), v.numpy()))
        first, second = v.numpy()
        assert second == 2 * first
        assert first - len(done) in (0, 1)
        done[:] = [1] * first


@everywhere
@pytest.mark.parametrize("as_container", [False, True])
def test_a_dequeue_loses_no_element_and_strands_no_producer(ctx, ctrl_c, rounds, device, as_container):
    queue, taken = em.FIFOQueue(2, device=device), []

    def produce():
        for n in itertools.count():
            try:
                queue.enqueue((np.array(n), np.ones(2)) if as_container else n)
            except em.AbortedError:
                return n

    with ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        try:
            for _ in range(rounds):
                ctrl_c.during(lambda: taken.append(queue.dequeue(timeout=30)))
        finally:
            queue.close()
        count = producer.result(30)
    taken += [queue.dequeue() for _ in range(queue.size())]
    assert [int(x[0] if as_container else x) for x in taken] == list(range(count))


@everywhere
def test_an_enqueue_adds_its_element_once_at_most(ctx, ctrl_c, rounds, device):
    queue, numbers, sure = em.FIFOQueue(1 << 20, device=device), itertools.count(), set()

    def enqueue():
        queue.enqueue(n := next(numbers))
        sure.add(n)

    for _ in range(rounds):
        ctrl_c.during(enqueue, 3e-4)
    held = [int(queue.dequeue()) for _ in range(queue.size())]
    assert held == sorted({*held, *sure})


@everywhere
@pytest.mark.parametrize("sent_first", [False, True])
def test_a_recv_loses_no_message(ctx, ctrl_c, rounds, device, sent_first):
    received, sent = [], []

    def send():
        em.send(len(sent), "x", device)
        sent.append(None)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            if sent_first:
                send(), send()
                ctrl_c.during(lambda: received.append(em.recv("x", device)), 1e-4)
            else:
                sender = pool.submit(send)
                ctrl_c.during(lambda: received.append(em.recv("x", device)))
                sender.result(30)
    while len(sent) < len(received):
        send()
    received += [em.recv("x", device) for _ in range(len(sent) - len(received))]
    assert list(map(int, received)) == list(range(len(sent)))
    ctx.sync()


def test_a_sync_that_is_interrupted_while_it_waits_loses_no_failure(ctx, ctrl_c, rounds):
    for _ in range(rounds):
        spoiled(T0), em.recv("x", T0)  # no sync can end before the send
        ctrl_c.during(ctx.sync)
        em.send(1, "x", T0)
        with pytest.raises(em.InvalidArgumentError, match="negative"):
            ctx.sync()
        ctx.sync()


def test_a_second_close_finishes_one_that_was_interrupted(cluster, ctrl_c, rounds):
    def streams():
        return sum(thread.name in ("eagermesh-courier", "eagermesh-receiver") for thread in threading.enumerate())

    before = streams()
    for _ in range(rounds):
        context = em.connect(cluster)
        v = em.Variable(1, device=T0)
        v.assign_add(1)
        ctrl_c.during(context.close, 2e-3)
        context.close()
        with pytest.raises(em.StaleHandleError, match="closed"):
            v.numpy()
    wait_until(lambda: streams() == before)
