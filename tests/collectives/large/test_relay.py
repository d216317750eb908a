"""The rules of flooding, and the two relays that follow them."""

import contextlib
import ctypes
import random
import select
import socket
from collections import deque

import pytest

from eagermesh.collectives.state.election import Proposal, Stance, pack_stance, unpack_stance
from eagermesh.collectives.state.relay import backend, portable_relay
from eagermesh.collectives.state.relay.flood import HEADER, MARK, Flood, Frame, take_frames
from eagermesh.collectives.state.relay.graph import children_of, is_between, parent_of, watched_by
from eagermesh.links import lanes, portable_lane
from eagermesh.links.wire import encode_note
from eagermesh.native.codes import Framing

SIZE = 6


@pytest.mark.parametrize("size", [2, 3, 25, 63, 64, 65, 1000])
def test_ranks_watch_each_other_and_their_tree_covers_the_group_in_order(size):
    def subtree(rank):
        return [rank, *(each for child in children_of(size, rank) for each in subtree(child))]

    watched = [watched_by(size, rank) for rank in range(size)]
    assert all(rank in watched[peer] for rank in range(size) for peer in watched[rank])
    assert max(map(len, watched)) <= 2 * (size - 1).bit_length()
    assert subtree(0) == list(range(size))
    assert all(
        parent_of(rank) in watched[rank] and rank in children_of(size, parent_of(rank)) for rank in range(1, size)
    )


def test_the_ranks_between_two_of_the_ring():
    def between(first, last):
        return [rank for rank in range(5) if is_between(first, rank, last, 5)]

    assert (between(1, 2), between(1, 4), between(3, 1), between(2, 2)) == ([], [2, 3], [0, 4], [0, 1, 3, 4])


def test_a_stance_survives_packing():
    stance = Stance(True, False, 0, (1, 70), (), (3, 2), Proposal((2, 2), (0, 2, 129), (0, 2), ()))
    assert [unpack_stance(pack_stance(each)) for each in (stance, Stance())] == [stance, Stance()]


@pytest.mark.parametrize("seed", range(10))
def test_every_notice_arrives_once_and_after_those_that_its_origin_had_heard(seed):
    chance, size = random.Random(seed), 9 + seed
    floods = [Flood(rank, size) for rank in range(size)]
    wires = {(rank, peer): deque() for rank in range(size) for peer in watched_by(size, rank)}
    for rank, peer in wires:
        floods[rank].links[peer] = peer
    causes = {}
    while len(causes) < 40 or any(wires.values()):
        if len(causes) < 40 and chance.random() < 0.05:
            rank = chance.randrange(size)
            frame, links = floods[rank].send(Framing.PASSING, 0, b"")
            causes[frame] = list(floods[rank].heard)
        elif busy := [pair for pair, wire in wires.items() if wire]:
            source, rank = chance.choice(busy)
            frame = wires[source, rank].popleft()
            links = floods[rank].receive(frame, source)
        else:
            continue
        for peer in links:
            wires[rank, peer].append(frame)
    for flood in floods:
        assert sorted(flood.heard) == sorted(frame for frame in causes if frame.origin != flood.rank)
        for place, frame in enumerate(flood.heard):
            assert {cause for cause in causes[frame] if cause.origin != flood.rank} <= set(flood.heard[:place])


class Rank0:
    """A relay, and the far ends of its links."""

    def __init__(self, relay, lane_type, cleanup):
        self.relay, self._lane_type, self._cleanup = relay, lane_type, cleanup
        self.far, self._received, self._heard = {}, {}, deque()

    def link(self, *peers):
        for peer in peers:
            near, far = socket.socketpair()
            with near:
                self.relay.attach(peer, self._lane_type(near.fileno()))
            far.settimeout(20)
            self.far[peer], self._received[peer] = self._cleanup.enter_context(far), bytearray()

    def bring(self, peer, *frames):
        self.far[peer].sendall(b"".join(frame.encode() for frame in frames))

    def sent_to(self, peer):
        while not (frame := next(take_frames(self._received[peer], SIZE), None)):
            piece = self.far[peer].recv(1 << 20)
            assert piece
            self._received[peer] += piece
        return frame

    def heard(self):
        while not self._heard:
            assert select.select([self.relay], [], [], 20)[0]
            self._heard += take_frames(bytearray(self.relay.take()), SIZE)
        return self._heard.popleft()


@pytest.fixture(params=[pytest.param("native", marks=pytest.mark.native), "portable"])
def rank_0(request):
    kinds = (backend.Relay, lanes.Lane) if request.param == "native" else (portable_relay.Relay, portable_lane.Lane)
    with contextlib.ExitStack() as cleanup:
        rank = Rank0(cleanup.enter_context(contextlib.closing(kinds[0](0, SIZE))), kinds[1], cleanup)
        rank.link(1, 2, 3)
        yield rank


def notice(origin, serial, framing=Framing.PASSING, subject=0, body=b"{}"):
    return Frame(origin, serial, subject, framing, body)


def test_a_frame_is_passed_on_once_and_not_back(rank_0):
    first, second = notice(5, 1, body=bytes(range(256)) * 4000), notice(5, 2)
    rank_0.bring(1, first)
    assert rank_0.heard() == rank_0.sent_to(2) == rank_0.sent_to(3) == first
    rank_0.bring(2, first, second)
    assert rank_0.heard() == rank_0.sent_to(1) == rank_0.sent_to(3) == second


def test_a_late_link_is_sent_what_lasts(rank_0):
    rank_0.bring(1, notice(5, 1), lasting := notice(5, 2, Framing.LASTING), notice(5, 3))
    assert [rank_0.heard().serial for _ in range(3)] == [1, 2, 3]
    rank_0.link(4)
    rank_0.relay.send(Framing.PASSING, 0, b"own")
    assert (rank_0.sent_to(4), rank_0.sent_to(4).body) == (lasting, b"own")


def test_an_addressed_frame_goes_back_the_way_that_its_subject_was_heard(rank_0):
    rank_0.bring(1, heard := notice(5, 1))
    assert rank_0.heard() == rank_0.sent_to(2) == rank_0.sent_to(3) == heard
    rank_0.bring(2, onward := notice(2, 1, Framing.ADDRESSED, 5), own := notice(2, 2, Framing.ADDRESSED, 0))
    assert (rank_0.sent_to(1), rank_0.heard()) == (onward, own)
    rank_0.bring(2, unrouted := notice(2, 3, Framing.ADDRESSED, 4))
    assert rank_0.sent_to(1) == rank_0.sent_to(3) == unrouted


@pytest.mark.parametrize(
    "last_bytes",
    [
        b"",
        HEADER.pack(MARK | 9, 1, 1, 0, 0),
        notice(SIZE, 1).encode(),
        notice(1, 1, subject=SIZE).encode(),
        notice(1, 1, len(Framing)).encode(),
        b"\xff" * 4,
    ],
)
def test_a_link_that_ends_or_is_malformed_is_a_loss(rank_0, last_bytes):
    rank_0.far[1].sendall(last_bytes)
    rank_0.far[1].close()
    for frame in (rank_0.heard(), rank_0.sent_to(2), rank_0.sent_to(3)):
        assert (frame.origin, frame.framing, frame.subject) == (0, Framing.LOSS, 1)


@pytest.mark.parametrize(
    "explanation", [notice(1, 1, Framing.LAST).encode(), notice(4, 1, Framing.LOSS, 1).encode(), encode_note({})]
)
def test_a_link_whose_end_was_explained_is_not_reported_to_others(rank_0, explanation):
    rank_0.far[1].sendall(explanation)
    rank_0.far[1].close()
    assert (rank_0.heard().body, rank_0.heard().framing) == (b"{}", Framing.LOSS)
    rank_0.relay.send(Framing.PASSING, 0, b"next")
    assert next(frame for frame in iter(lambda: rank_0.sent_to(2), None) if frame.origin == 0).body == b"next"


@pytest.mark.parametrize("rank_0", [pytest.param("native", marks=pytest.mark.native)], indirect=True)
def test_the_native_relay_reports_a_loss_while_this_thread_holds_the_gil(rank_0):
    with_gil, frame = ctypes.PyDLL(None), ctypes.create_string_buffer(HEADER.size)
    rank_0.far[2].setblocking(True)
    with_gil.shutdown(rank_0.far[1].fileno(), socket.SHUT_RDWR)
    assert with_gil.recv(rank_0.far[2].fileno(), frame, HEADER.size, socket.MSG_WAITALL) == HEADER.size
    assert HEADER.unpack(frame.raw) == (MARK, 0, 1, 1, Framing.LOSS)
