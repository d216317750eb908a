"""Ctrl-C at every point of the portable session. The native one runs no Python in which it could land."""

import contextlib
import itertools
import select

import numpy as np
import pytest

from eagermesh.collectives.messages import outbox
from eagermesh.links import portable_lane
from eagermesh.links.tls import link, portable_session
from eagermesh.links.wire import read_exactly
from tests.support.interrupts import interrupted_at
from tests.support.links import encrypted_pair

MODULES = (link, outbox, portable_lane, portable_session)


@pytest.fixture
def ends(monkeypatch):
    monkeypatch.setattr(link, "Session", portable_session.Session)
    with encrypted_pair() as pair:
        yield pair


@pytest.fixture
def lanes(ends):
    with contextlib.ExitStack() as opened:
        yield [opened.enter_context(contextlib.closing(portable_lane.Lane(end.fileno(), end.session))) for end in ends]


def finish(transfer, parts, done):
    while not transfer(parts, done, 1):
        pass


@pytest.mark.parametrize("side", ["write", "read"])
def test_an_interrupted_transfer_goes_on_from_its_count(ends, lanes, side):
    for point in itertools.count():
        sent, got = np.arange(point, point + 4_500), np.zeros(4_500, np.int64)
        for name, lane, parts in [("write", lanes[0], (sent[:7], sent[7:])), ("read", lanes[1], (got[:9], got[9:]))]:
            done = np.array([0])
            if name == side:
                with interrupted_at(point, *MODULES) as fired:
                    finish(getattr(lane, name), parts, done)
            finish(getattr(lane, name), parts, done)
        np.testing.assert_array_equal(got, sent)
        if not fired:
            break
    assert point > 20
    assert not select.select(ends, [], [], 0)[0]


def test_an_interrupted_message_is_whole_or_cancelled_and_the_next_one_follows(ends, lanes):
    sender, outcomes = outbox.Outbox(lanes[0]), set()
    ends[1].settimeout(20)
    for point in itertools.count():
        with interrupted_at(point, *MODULES) as fired:
            sender.send(np.frombuffer(b"A", np.uint8), np.frombuffer(b"first", np.uint8), lambda: None)
        sender.send(np.frombuffer(b"B", np.uint8), np.frombuffer(b"later", np.uint8), lambda: None)
        if (message := read_exactly(ends[1], 7)).startswith(b"A"):
            outcomes.add(message if message[-1] else "cancelled")
            message = read_exactly(ends[1], 7)
        assert message == b"Blater\1"
        if not fired:
            break
    sender.close()
    assert outcomes == {b"Afirst\1", "cancelled"}


def test_a_link_carries_on_after_an_interrupted_sendall(ends):
    near, far = ends
    far.settimeout(20)
    for point in itertools.count():
        with interrupted_at(point, *MODULES) as fired:
            near.sendall(b"first")
        near.sendall(b"later")
        assert (got := read_exactly(far, 5)) == b"later" or got + read_exactly(far, 5) == b"firstlater"
        if not fired:
            break
    assert point > 10
