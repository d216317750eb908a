"""Each kind of fault that fuzzing has found. `python -m tests.fuzz` runs these under the sanitizers too."""

import gc
import json
import math
import random
import socket
import struct

import numpy as np
import pytest

from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Place, Plan, Step
from eagermesh.collectives.calls import objects
from eagermesh.collectives.messages.message import FIXED
from eagermesh.collectives.messages.reader import Reader
from eagermesh.core.errors import InvalidArgumentError, ResourceExhaustedError
from eagermesh.native.codes import Action, Space
from tests.support.groups import thread_ranks

extension = pytest.importorskip("eagermesh.native.extension")

from tests.fuzz import bundles, engines  # noqa: E402
from tests.fuzz.peer import Peer  # noqa: E402


def call_of(plan, direct=False):
    plans = (Plan().encode(), plan.encode()) if direct else (plan.encode(), b"")
    return extension.PreparedCall(engines.SIGNATURE, False, *plans, True, 12, 0, 2)


@pytest.mark.parametrize("dtype", ["O", "T", "i8,O"])
def test_bytes_never_replace_an_arrays_pointers(dtype):
    array = np.zeros(4, dtype)
    with pytest.raises(ValueError, match="do not fit"):
        extension.unpack(np.zeros(array.nbytes, np.uint8), [array])
    with Peer(shared=True) as peer:
        with pytest.raises(ValueError, match="packed"):
            peer.lane.read((array,), np.zeros(1, np.int64), 0)
        with pytest.raises(ValueError, match="packed"):
            engines.engine_for([peer]).run(call_of(Plan()), (), (array,), False)


@pytest.mark.parametrize("size", [100, 5000])
def test_a_copy_may_overlap_its_source(size):
    flat = np.arange(size, dtype=np.int16)
    extension.pack([np.zeros(1, np.int16), flat[:-1]], flat)
    assert flat.tolist() == [0, *range(size - 1)]


@pytest.mark.parametrize(
    ("exposure", "complaint"),
    [((0, 64, 1), "misaligned"), ((-8, 64, -1), "outside"), ((0, 64, (16 << 10) - 56), "cannot be mapped")],
)
def test_a_peers_array_must_be_aligned_and_in_bounds(exposure, complaint):
    plan = Plan()
    plan.reduce([OUTPUT], [INPUT._replace(depth=1), Place(Space.INPUT, owner=1, depth=1)], 8)
    with Peer(shared=True, reachable=exposure[0] != 0) as peer:
        peer.send(engines.record(engines.exposures(exposure, exposure)))
        with pytest.raises(ConnectionAbortedError, match=complaint):
            engines.engine_for([peer]).run(call_of(plan, direct=True), (np.ones(8),), (np.ones(8),), False)


def test_a_plans_loop_can_be_interrupted():
    plan = Plan()
    plan.repeat_since(0, 1 << 32, 1)
    with Peer(shared=True) as peer, pytest.raises(engines.GaveUp):
        peer.send(engines.record())
        engines.engine_for([peer]).run(call_of(plan), (), (), False)


def test_a_collection_cannot_free_the_records_of_a_disagreement():
    def stop_once_opened(phase, details):
        if engine.number:
            engine.stop()

    call, thresholds = extension.PreparedCall(b"other", False, Plan().encode(), b"", False, 0, 0, 2), gc.get_threshold()
    with Peer(shared=True) as peer:
        peer.send(engines.record())
        engine = engines.engine_for([peer])
        spare = [([], (number, None)) for number in range(3000)]  # empties Python's free lists
        gc.callbacks.append(stop_once_opened)
        gc.set_threshold(1)
        try:
            records = engine.run(call, (), (), False)
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(stop_once_opened)
    del spare
    assert records == [(b"other", b""), (engines.SIGNATURE, b"")]


def test_memory_that_a_peer_could_shrink_is_not_mapped(tmp_path):
    with open(tmp_path / "unsealed", "w+b") as file, socket.socket(socket.AF_UNIX) as sock:
        file.truncate(2 * (extension.RING_HEAD_BYTES + (2 << 16)))
        with pytest.raises(OSError, match="sealed"):
            extension.Lane(sock.fileno(), file.fileno())


def test_odd_arguments_get_ordinary_treatment():
    assert extension.await_readable((), -1, -math.inf) is None
    with pytest.raises(TypeError, match="leg"):
        extension.Engine(0, 0, (None,), (5,), (0, 0), None, None, None)


def header(shape, kind=0):
    return FIXED.pack(1, len(shape), 0, kind, 8) + struct.pack(f"<q{len(shape)}Q", 0, *shape)


@pytest.mark.parametrize("sent", [header([0, *[1 << 21] * 4]), header([1 << 63]), header([1], kind=9)])
def test_a_header_that_no_sender_could_mean_ends_the_lane(sent):
    with Peer(shared=True) as peer:
        peer.send(sent + b"\1\1")
        assert peer.lane.receive_at_once(0, None, None) is None
        reader = Reader(1, peer.lane)
        reader.advance(lambda source, envelope: np.empty(envelope.shape, envelope.dtype), 0)
    assert reader.ended == "it sent a malformed message"


def test_a_message_with_no_memory_for_it_fails_its_receive():
    with thread_ranks(2) as ranks:
        lane = ranks[0].state.message_lanes.by_rank[1]
        assert lane.write((np.frombuffer(header([1 << 60]), np.uint8),), np.zeros(1, np.int64), 1)
        with pytest.raises(ResourceExhaustedError, match=r"no memory .* from rank 0"):
            ranks[1].background.recv(0).result(20)


@pytest.mark.parametrize(
    "text",
    [
        *map(json.dumps, [["nothing"], [[]], ["set", ["list"]], ["dict", 1], ["int", 5], {"a": 1}, []]),
        *(json.dumps(["array", 0, 1, shape]) for shape in (["a", 1 << 40], [-1], [0, 1 << 70], 3)),
        "{",
        pytest.param('["list",' * 5000, id="deep"),
    ],
)
def test_a_malformed_object_is_called_so(text):
    with pytest.raises(InvalidArgumentError, match="malformed object"):
        objects.decode(np.frombuffer(struct.pack("<Q", len(text)) + text.encode(), np.uint8), np.asarray)


def test_both_engines_merge_and_refuse_bundles_alike():
    assert {bundles.large_openings(random.Random(seed)) for seed in range(300)} == {"done", "disagreed", "refused"}


def test_an_empty_refill_needs_no_window():
    plan, window = Plan(), Place(Space.OWN_WINDOW, 9)
    plan.steps += [Step(Action.COPY, targets=[OUTPUT], sources=[window])]
    plan.steps += [Step(Action.COPY, targets=[window], sources=[INPUT])]
    with Peer(shared=True) as peer:
        peer.send(engines.record())
        assert engines.engine_for([peer]).run(call_of(plan), (), (), False) is None
