"""A large group's opening, with peers whose bundles may be malformed. The two engines must make the same of them."""

import contextlib
import struct

import numpy as np

from eagermesh.collectives.algorithms.opening import legs_of
from eagermesh.collectives.algorithms.plan import Plan
from eagermesh.collectives.algorithms.topology import Limits, Topology
from eagermesh.collectives.engines import bundles
from eagermesh.native import extension
from tests.fuzz import inputs
from tests.fuzz.engines import GROUP, SIGNATURE, give_up
from tests.fuzz.peer import Peer

_SIZE = 7
_LEGS = legs_of(Topology(tuple(range(_SIZE)), limits=Limits(mesh_ranks=1)), 0)
_SPOKEN_FOR = {4: [4], 1: [1, 5], 2: [2, 3, 6]}  # by each of rank 0's peers


def _framed(bundle):
    return struct.pack("<IIII", 16 + len(bundle), 0, 1, GROUP) + bundle


def _random_bundle(rng, ranks):
    runs = []
    for rank in ranks if rng.random() < 0.9 else rng.sample(range(_SIZE), rng.randrange(1, _SIZE + 1)):
        signature = rng.choice([SIGNATURE] * 12 + [b"", b"another" * 5])
        own = bundles.Run(range(rank, rank + 1), signature, rng.randbytes(rng.choice([3, 3, 3, 0, 5000])))
        runs = bundles.merge(runs, bundles.encode([own]), _SIZE)
    return inputs.mutated(rng, bundles.encode(runs)) if rng.random() < 0.2 else bundles.encode(runs)


def _in_python(own, given):
    """The records, or None for a refusal, and what was sent to each peer."""
    runs, sent = [bundles.Run(range(1), SIGNATURE, own)], {}
    try:
        for leg in _LEGS:
            if leg.sends:
                sent[leg.peer] = _framed(bundles.encode(runs))
            else:
                runs = bundles.merge(runs, given[leg.peer], _SIZE)
        return [(said, bytes(attached)) for said, attached in bundles.unpack(runs, _SIZE)], sent
    except ConnectionAbortedError:
        return None, sent


def large_openings(rng):
    own, given = rng.randbytes(3), {peer: _random_bundle(rng, ranks) for peer, ranks in _SPOKEN_FOR.items()}
    expected, sent = _in_python(own, given)
    with contextlib.ExitStack() as cleanup:
        peers = {rank: cleanup.enter_context(Peer(shared=False)) for rank in range(1, _SIZE)}
        for rank, bundle in given.items():
            peers[rank].send(_framed(bundle))
        lanes = (None, *(peer.lane for peer in peers.values()))
        engine = extension.Engine(0, GROUP, lanes, _LEGS, (0, 0), give_up, give_up, give_up)
        cleanup.callback(engine.stop)
        call = extension.PreparedCall(SIGNATURE, True, Plan().encode(), b"", False, 0, 0, _SIZE)
        try:
            records = engine.run(call, (np.frombuffer(own, np.uint8),), (), False)
        except ConnectionAbortedError:
            assert expected is None
            return "refused"
        assert records == (None if {said for said, _ in expected} == {SIGNATURE} else expected)
        if all(bundles.encode(bundles.merge([], each, _SIZE)) == each for each in given.values()):  # no stray padding
            assert {rank: peers[rank].socket.recv(1 << 20) for rank in sent} == sent
        return "disagreed" if records else "done"
