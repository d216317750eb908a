"""Random and mutated plans, and malformed openings and exposures, against an engine that is rank 0."""

import contextlib
import struct

import numpy as np

from eagermesh.collectives.algorithms.opening import Leg
from eagermesh.collectives.algorithms.plan import Place, Plan, Step
from eagermesh.native import extension
from eagermesh.native.codes import HERE, Action, Space
from tests.fuzz import inputs
from tests.fuzz.peer import ARENA_BYTES, RING_BYTES, Peer

GROUP = 7
SIGNATURE = b"signature"
_ARRAY_BYTES = 4096


class GaveUp(Exception):
    pass


def give_up(*_):
    raise GaveUp


def legs(size):
    peers = range(1, size)
    return (
        *(Leg(True, peer, (0,)) for peer in peers),
        *(Leg(False, peer, (peer,), peer == size - 1) for peer in peers),
    )


def engine_for(peers, on_wait=give_up):
    lanes = (None, *(peer.lane for peer in peers))
    return extension.Engine(0, GROUP, lanes, legs(len(lanes)), (0, 0), on_wait, give_up, give_up)


def record(attachment=b"", number=1):
    body = SIGNATURE.ljust(16, b"\0") + attachment
    return struct.pack("<IIII", 16 + len(body), len(SIGNATURE), number, GROUP) + body


def exposures(*arrays):
    """One input and one output, each as address, size and offset in the arena."""
    return struct.pack("<II6Q", 1, 1, *(number % (1 << 64) for array in arrays for number in array))


def _tree(rng, depth=0):
    if depth and (depth == 16 or rng.random() < 0.7):
        return [depth]
    return _tree(rng, depth + 1) + _tree(rng, depth + 1)


def random_plan(rng, size, direct):
    def place(written, may_be_remote=direct, **fields):
        offset = rng.choice([0] * 12 + [16, 64, 1, _ARRAY_BYTES - 16, RING_BYTES - 16])
        if may_be_remote and rng.random() < 0.5:
            return Place(Space.OUTPUT if written else rng.randrange(2), 0, offset, rng.randrange(1, size), **fields)
        space = rng.choice([Space.OUTPUT, Space.SCRATCH] * 3 + ([Space.OWN_WINDOW] if written else [*Space]))
        return Place(space, rng.randrange(1, size) if space >= Space.ATTACHED else 0, offset, HERE, **fields)

    plan = Plan()
    plan.scratch(_ARRAY_BYTES)
    if rng.random() < 0.3:
        plan.copy(Place(Space.OWN_WINDOW, rng.randrange(1, size)), Place(Space.INPUT), rng.choice([17, _ARRAY_BYTES]))
        plan.signal_with_opening(range(1, size))
    plan.trades_windows = rng.random() < 0.3
    first_step = len(plan.steps)
    for _ in range(rng.randrange(4)):
        length, peer = rng.choice([1, 17, 17, 256, 256, 1025, _ARRAY_BYTES]), rng.randrange(1, size)
        match rng.randrange(6):
            case 0:
                for _ in range(rng.randrange(3)):
                    plan.send(peer, place(False, False), length)
                    plan.receive(peer, place(True, False), length)
                plan.end_round()
            case 1:
                remote = rng.random() < 0.5
                plan.copy(place(True, direct and remote), place(False, direct and not remote), length)
            case 2 if direct:
                plan.steps.append(Step(Action.CONFIRM, peer))
            case 3:
                window = place(False, False)._replace(space=Space.OWN_WINDOW, which=peer)
                plan.copy(place(True, False), window, length)
                plan.copy(window, place(False, False), length)
            case _:
                partial = rng.random() < 0.3
                targets = [place(True, partial=partial) for _ in range(rng.randrange(1, 4))]
                plan.reduce(targets, [place(False, depth=d, partial=rng.random() < 0.2) for d in _tree(rng)], length)
    if rng.random() < 0.2:
        plan.repeat_since(first_step, rng.choice([1, 3, 1 << 50]), rng.choice([1, 16]))
    return plan.encode()


def _run(rng, spoils_plan):
    size, direct = rng.choice([2, 2, 3]), rng.random() < 0.6
    plan = random_plan(rng, size, direct)
    if spoils_plan and rng.random() < 0.7:
        at = 8 * rng.randrange(len(plan) // 8)
        plan = rng.choice([plan[:at] + inputs.word(rng) + plan[at + 8 :], inputs.mutated(rng, plan)])
    arithmetic = rng.randrange(15), rng.randrange(5), size
    try:
        plans = (Plan().encode(), plan) if direct else (plan, b"")
        call = extension.PreparedCall(SIGNATURE, not direct, *plans, rng.random() < 0.9, *arithmetic)
    except ValueError:
        return "refused"
    x, out, theirs = (np.frombuffer(rng.randbytes(_ARRAY_BYTES), np.uint8).copy() for _ in range(3))
    original = x.tobytes()

    def exposure(lies):
        # An address is true or unmapped: the engine writes where it is told, and this process is the peer too.
        if not lies:
            return theirs.ctypes.data, _ARRAY_BYTES, rng.choice([-1, 0, 64])
        offset = rng.choice([inputs.number(rng), ARENA_BYTES - rng.choice([0, 1, 16, _ARRAY_BYTES, _ARRAY_BYTES - 1])])
        return rng.choice([0, 1, -1, -16, 1 << 63]), rng.choice([_ARRAY_BYTES, inputs.number(rng)]), offset

    with contextlib.ExitStack() as cleanup:
        peers = []
        for _ in range(1, size):
            garbles, lies = (not spoils_plan and rng.random() < 0.4 for _ in range(2))
            reachable = not garbles and rng.random() < 0.8
            peers.append(peer := cleanup.enter_context(Peer(rng.random() < (0.95 if direct else 0.6), reachable)))
            data = record(exposures(exposure(lies), exposure(lies)) if direct else original)
            peer.send((inputs.mutated(rng, data) if garbles else data) + bytes(3 * _ARRAY_BYTES))
            if garbles and rng.random() < 0.4:
                peer.scribble(rng)

        def on_wait(*_):
            rng.choice([peers[0].lane.close, engine.stop, peers[0].hang_up])()
            if rng.random() < 0.8:
                raise GaveUp

        engine = engine_for(peers, on_wait)
        try:
            outcome = "disagreed" if engine.run(call, (x,), (out,), False) else "done"
        except (GaveUp, ConnectionAbortedError, MemoryError):
            outcome = "failed"
        engine.stop()
    assert x.tobytes() == original
    return outcome


def plans(rng):
    return _run(rng, spoils_plan=True)


def openings(rng):
    return _run(rng, spoils_plan=False)
