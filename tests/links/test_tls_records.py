"""What an encrypted link does with bytes, once its handshake is over."""

import contextlib
import os
import random
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eagermesh.collectives.sequencing import channel
from eagermesh.core.cluster.encryption import Encryption, token_credentials
from eagermesh.core.concurrency.alarm import Alarm
from eagermesh.core.errors import PeerLostError
from eagermesh.links.lanes import await_readable, socket_lane
from eagermesh.links.wire import read_exactly
from tests.support.groups import thread_ranks
from tests.support.links import TOKEN, Served, encrypted_pair
from tests.support.relays import Relay

RECORD = 16 << 10


@pytest.fixture
def ends():
    with encrypted_pair() as pair:
        yield pair


@pytest.fixture
def lanes(ends):
    with contextlib.closing(socket_lane(ends[0])) as near, contextlib.closing(socket_lane(ends[1])) as far:
        yield near, far


@pytest.fixture
def relayed():
    with (
        Served(token_credentials(TOKEN)) as served,
        Relay(served.listener.port) as relay,
        served.link(Encryption(TOKEN), relay.port) as (near, far),
    ):
        yield near, relay, far


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def is_readable(link, seconds=0):
    return bool(select.select([link], [], [], seconds)[0])


def move(transfer, *parts, done=0):
    done = np.array([done])
    while not transfer(parts, done, 1):
        pass


def received(lane, size):
    move(lane.read, values := np.empty(size, np.uint8))
    return values.tobytes()


def narrow(near, far):
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 10)
    far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)


def test_the_network_sees_neither_data_nor_the_greeting_nor_the_note(relayed):
    near, relay, far = relayed
    near.sendall(b"a secret" * 100)
    assert read_exactly(far, 800) == b"a secret" * 100
    assert len(relay.seen) > 800
    assert not [word for word in (b"secret", b"eagermesh-data", b"service") if word in relay.seen]


def test_a_poll_says_exactly_whether_bytes_are_unread(ends):
    near, far = ends
    assert not is_readable(near)
    pieces = [b"abc", b"d", noise(2 * RECORD + 1).tobytes(), b"ef"]
    for piece in pieces:
        near.sendall(piece)
    unread = b"".join(pieces)
    for size in (1, 2, 1, RECORD, RECORD, 2, 1):
        assert is_readable(far, 20)
        assert read_exactly(far, size) == unread[:size]
        unread = unread[size:]
    assert not unread
    assert not is_readable(far)


def test_a_link_times_out_and_ends_as_a_socket_does(ends):
    near, far = ends
    far.settimeout(0.01)
    with pytest.raises(TimeoutError):
        far.recv(1)
    far.settimeout(None)
    with pytest.raises(BlockingIOError):
        far.recv(1, socket.MSG_DONTWAIT)
    near.sendall(b"last words")
    near.shutdown(socket.SHUT_WR)
    assert [far.recv(100, socket.MSG_WAITALL), far.recv(1)] == [b"last words", b""]
    far.sendall(b"an answer")
    assert near.recv(100) == b"an answer"
    near.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        near.sendall(b"!")


def test_nothing_can_go_around_the_encryption(ends):
    near, _ = ends
    for bypass in (near.dup, lambda: near.sendmsg([b"!"]), lambda: near.recv(1, socket.MSG_PEEK)):
        with pytest.raises(NotImplementedError):
            bypass()


def test_a_lane_takes_over_what_its_link_had_read_ahead(ends):
    near, far = ends
    near.sendall(b"a note, and then a tensor")
    assert read_exactly(far, 6) == b"a note"
    with contextlib.closing(socket_lane(far)) as lane:
        far.close()
        assert received(lane, 19) == b", and then a tensor"


def test_a_wait_for_a_lane_sees_bytes_that_have_left_the_socket(lanes):
    near, far = lanes
    move(near.write, values := noise(RECORD))
    first = received(far, RECORD - 100)
    with contextlib.closing(Alarm()) as silent:
        for _ in range(1000):  # the test would time out if each slept for its second
            await_readable((far,), silent.fileno(), 1)
    assert first + received(far, 100) == values.tobytes()


def test_each_end_reads_on_one_thread_while_it_writes_on_another(ends, lanes):
    narrow(*ends)
    rng = random.Random(1)
    sizes = [0, 1, 2, 8191, 8192, RECORD - 1, RECORD, RECORD + 1, 16 * RECORD, 16 * RECORD + 1, 700_000]
    transfers = [[noise(rng.choice(sizes), seed) for _ in range(rng.randint(1, 4))] for seed in range(25)]
    stream = b"".join(part.tobytes() for parts in transfers for part in parts)

    def write(lane):
        for parts in transfers:
            move(lane.write, *parts)

    def read(lane, rng):
        got = bytearray()
        while len(got) < len(stream):
            got += received(lane, min(rng.choice(sizes), len(stream) - len(got)))
        return got == stream

    with ThreadPoolExecutor(4) as pool:
        writing = [pool.submit(write, lane) for lane in lanes]
        reading = [pool.submit(read, lane, random.Random(seed)) for seed, lane in enumerate(lanes)]
        assert [future.result() for future in writing + reading] == [None, None, True, True]


def fill(lane, values):
    """Writes the values until the socket is full. Gives how often they went whole, and how much of them went then."""
    whole = 0
    while lane.write((values,), done := np.array([0]), 0):
        whole += 1
    return whole, int(done[0])


@pytest.mark.parametrize("size", [1, 1000, RECORD, 5 * RECORD])
def test_a_finished_write_arrives_with_no_further_call_and_an_unfinished_one_can_go_on(ends, lanes, size):
    narrow(*ends)
    near, far = lanes
    whole, done = fill(near, values := noise(size))
    assert received(far, whole * size) == values.tobytes() * whole
    with ThreadPoolExecutor(1) as pool:
        rest = pool.submit(received, far, size + 3)
        move(near.write, values, noise(3), done=done)
        assert rest.result() == values.tobytes() + noise(3).tobytes()


def test_a_write_that_is_continued_with_another_ending_breaks_the_lane(ends, lanes):
    narrow(*ends)
    while fill(lanes[0], np.ones(1000, np.uint8))[1] != 999:  # until only the last byte is unreported
        received(lanes[1], 1000)
    with pytest.raises(ConnectionError, match="Protocol error"):
        move(lanes[0].write, np.zeros(1, np.uint8))


CHANGES = {
    "a bit of the content": lambda data: data[:9] + bytes([data[9] ^ 1]) + data[10:],
    "a bit of the tag": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "a shorter length": lambda data: data[:4] + bytes([data[4] - 1]) + data[5:],
    "an impossible length": lambda data: data[:3] + b"\xff" + data[4:],
    "plain text": lambda data: b"plain text, in place of a record",
    "a plain alert that asks to close": lambda data: b"\x15\x03\x03\x00\x02\x01\x00" + data,
}


@pytest.mark.parametrize("reader", ["link", "lane"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_bytes_end_the_link_for_both_ends(relayed, change, reader):
    near, relay, far = relayed
    near.sendall(b"genuine")
    assert read_exactly(far, 7) == b"genuine"
    relay.change = CHANGES[change]
    near.sendall(bytes(100))
    with contextlib.closing(socket_lane(far)) as lane:
        for _ in range(2):
            with pytest.raises(ConnectionError, match="changed on the way"):
                far.recv(1) if reader == "link" else received(lane, 1)
    with contextlib.suppress(ConnectionResetError):
        assert near.recv(1) == b""


def test_a_record_that_is_sent_again_is_refused(relayed):
    near, relay, far = relayed
    relay.change = lambda data: data * 2
    near.sendall(b"once")
    assert read_exactly(far, 4) == b"once"
    with pytest.raises(ConnectionError, match="changed on the way"):
        far.recv(4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_neither_use_nor_disturb_a_session(ends, lanes):
    near, far = ends
    near.sendall(b"before")
    assert far.recv(2) == b"be"
    if not (child := os.fork()):
        refusals = 0
        for use in (lambda: near.sendall(b"!"), lambda: far.recv(1), lambda: move(lanes[0].write, noise(1))):
            try:
                use()
            except OSError:
                refusals += 1
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    near.sendall(b" and after")
    assert read_exactly(far, 14) == b"fore and after"


def test_a_changed_tensor_fails_the_collective_and_names_the_cause(monkeypatch):
    monkeypatch.setattr(channel, "NOTICE_WAIT_SECS", 600)  # the rank that sees the change must not wait for a notice
    with contextlib.ExitStack() as held:
        relays, connect = [], socket.create_connection

        def through_a_relay(address, seconds=None):
            if seconds is None:  # it is a relay that dials
                return connect(address)
            relays.append(held.enter_context(Relay(address[1])))
            return connect(("127.0.0.1", relays[-1].port), seconds)

        monkeypatch.setattr(socket, "create_connection", through_a_relay)
        ranks = held.enter_context(thread_ranks(2, "tls"))
        before = [len(relay.seen) for relay in relays]
        ranks.each(lambda group: group.all_reduce(np.ones(10_000)))
        [carrier] = [relay for relay, size in zip(relays, before, strict=True) if len(relay.seen) > size + 80_000]
        carrier.change = CHANGES["a bit of the content"]
        errors = ranks.errors(lambda group: group.all_reduce(np.ones(100_000)))
    assert [type(error) for error in errors] == [PeerLostError] * 2
    assert all("changed on the way" in str(error) for error in errors)


def test_a_group_reduces_and_sends_over_encrypted_links():
    def work(group):
        sums = [group.all_reduce(np.arange(size) * 10**group.rank) for size in (1, 300_001)]
        group.send(np.arange(200_000) + group.rank, (group.rank + 1) % 3)
        np.testing.assert_array_equal(group.recv((group.rank - 1) % 3), np.arange(200_000) + (group.rank - 1) % 3)
        for total in sums:
            np.testing.assert_array_equal(total, np.arange(len(total)) * 111)
        return set(group.transports.values())

    with thread_ranks(3, "tls") as ranks:
        assert ranks.each(work) == [{"tls"}] * 3
