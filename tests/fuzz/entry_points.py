"""Everything that the native module exports, in any order, with sound arguments and with spoiled ones."""

import contextlib
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from eagermesh import asarray
from eagermesh.collectives.algorithms.plan import INPUT, OUTPUT, Plan
from eagermesh.collectives.state.tensor_support import active_trace
from eagermesh.core.catalog.table import OPS
from eagermesh.links.arena import anonymous_file
from eagermesh.native import extension
from tests.fuzz import engines, inputs
from tests.fuzz.peer import Peer
from tests.support.links import encrypted_pair

_REFUSALS = (TypeError, ValueError, OverflowError, MemoryError, OSError, AttributeError, BufferError, engines.GaveUp)
# Where a random number would name someone else's descriptor, process or memory, or a long wait.
_KEPT = {
    "Lane": [0, 1],
    "Lane.attach_arena": [0],
    "Lane.await_bytes": [0],
    "Lane.pid": [0],
    "Engine": [4],
    "Session.read": [0],
    "Session.write": [0],
    "await_readable": [1],
    "can_reach": [0, 1],
    "map_shared": [0],
    "free_shared": [0],
    "dispatch": [0, 1],
}


def exported():
    names = {name for name, value in vars(extension).items() if callable(value)}
    for kind in (extension.Lane, extension.PreparedCall, extension.Engine, extension.Outbox, extension.Session):
        names |= {f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("__")}
    return names


def _sound_arguments(rng, peer, link, file, x, call):
    """For each export, a function that makes them. An attribute's argument is a value to give it."""
    nonce, budget = np.arange(16, dtype=np.uint8), extension.new_budget(rng.choice([0, 1 << 18, 1 << 30]))

    mapped = extension.map_shared(file.fileno(), 0, 1) if os.fstat(file.fileno()).st_size else x

    def transfer():
        parts = tuple(inputs.array(rng) for _ in range(rng.randrange(6)))
        return parts, np.array([rng.choice([0, 0, inputs.number(rng) >> 1])]), rng.choice(inputs.SECONDS)

    def fusion():
        flat = np.ones(x.nbytes + 3000, np.uint8)
        return rng.choice([[x, flat[:3000].copy()], [flat[1:], flat[:1]], [flat[:9], flat[8:-1]]]), flat

    def key():
        return "kind", rng.choice([None, 1, ("sum", 0)]), rng.choice([x, x, None, [x, x]])

    def descriptor():
        return rng.choice([file.fileno(), peer.socket.fileno(), -1, 1 << 30, 1 << 40, "0"])

    numbers = "Lane.error Lane.window_bytes Engine.number Engine.finished Engine.claims Engine.caller"
    bare = "Lane.close Lane.after_fork Engine.stop adopt_pool release_pool trim_pool take_refusal"
    bare += " Outbox.pass_parcel Outbox.is_empty Outbox.close flush_outboxes forget_sites Session.abandon_write"
    bare += " Claim Runner set_up_sites"  # which refuse so few. The fuzzers of records and the tests give them theirs
    numbers += " Outbox.unmarked Outbox.last_effect Outbox.claim"
    return {
        **dict.fromkeys(numbers.split(), lambda: (rng.choice([0, inputs.number(rng)]),)),
        **dict.fromkeys(
            ["Lane.reading", "Lane.writing", "Engine.busy", "Engine.overlapped"], lambda: (rng.random() < 0.5,)
        ),
        **dict.fromkeys(bare.split(), tuple),
        "Relay": lambda: (0, 3),
        "Lane": lambda: (descriptor(), rng.choice([descriptor(), -1]), True, rng.choice([None, None, link.session])),
        "Session": lambda: (types.SimpleNamespace(addresses=lambda: rng.choice([bytes(8), bytes(999), None])),),
        "Session.read": lambda: (link, inputs.array(rng), rng.choice(inputs.SECONDS)),
        "Session.write": lambda: (link, inputs.array(rng), rng.choice(inputs.SECONDS)),
        "Lane.pid": lambda: (rng.choice([0, -1, os.getpid(), None]),),
        "Engine.busy_thread": lambda: (rng.choice([0, inputs.number(rng)]),),
        "Engine.busy_name": lambda: (rng.choice([None, "name"]),),
        "Engine.callback": lambda: (rng.choice([{}, {threading.get_ident(): None}, None]),),
        "Lane.attach_arena": lambda: (descriptor(),),
        "Lane.count_into": lambda: (np.zeros(rng.choice([1, 2, 2]), np.int64),),
        "Engine.count_into": lambda: (np.zeros(rng.choice([1, 2, 2]), np.int64),),
        "Lane.await_bytes": lambda: (rng.choice(inputs.SECONDS),),
        "Lane.read": transfer,
        "Lane.write": transfer,
        "Lane.send_at_once": lambda: (inputs.array(rng), rng.choice([0, "t" * 64]), None),
        "Lane.receive_at_once": lambda: (0, rng.choice([None, x]), None),
        "Lane.peek_at_once": lambda: (rng.choice([0, None, "t" * 64]), None, rng.random() < 0.5),
        "PreparedCall": lambda: (b"", False, *(engines.random_plan(rng, 2, d) for d in (False, True)), True, 11, 0, 2),
        "Engine": lambda: (0, 1, (None, peer.lane, peer.lane), engines.legs(3), (0, 0), *[engines.give_up] * 3),
        "Engine.run": lambda: (call, (np.arange(1.0, 9.0),), (x,), False),
        "Engine.remember": lambda: (*key(), None, call, rng.choice([x, [x, x], None])),
        "Engine.call": lambda: (*key(), rng.choice([None, x, np.empty_like(x)]), None, None),
        "await_readable": lambda: ((peer.lane,), file.fileno(), rng.choice(inputs.SECONDS)),
        "can_reach": lambda: (*rng.choice([(os.getpid(), nonce.ctypes.data), (os.getpid(), 1), (-1, 0)]), bytes(nonce)),
        "empty": lambda: (rng.choice([x.shape, (inputs.number(rng), inputs.number(rng))]), x.dtype),
        "memory_file": lambda: ("any", inputs.number(rng)),
        "map_shared": lambda: (descriptor(), rng.choice([0, inputs.number(rng)]), rng.choice([1, inputs.number(rng)])),
        "free_shared": lambda: (file.fileno(), rng.choice([x, mapped])),
        "new_budget": lambda: (inputs.number(rng),),
        "adopt_budget": lambda: (budget,),
        "budget_used": lambda: (budget,),
        "describe": lambda: ([x, inputs.array(rng)], rng.random() < 0.5),
        "allocate": lambda: (extension.describe([inputs.plain_array(rng), inputs.plain_array(rng)], False),),
        "Outbox": lambda: (peer.lane,),
        "Outbox.put": lambda: (rng.choice([bytes(rng.choice([0, 9, 1 << 20])), x]),),
        "Outbox.put_fetch": lambda: (1, inputs.number(rng)),
        "Outbox.tend": lambda: (peer.lane.close() or 0,),  # which would otherwise wait for work
        "take_answer": lambda: (peer.lane, peer.hang_up() or 1, np.zeros(1, np.int64)),
        "call_if_free": lambda: (threading.Lock(), len, rng.choice([(), 1])),
        "CollectiveMethod": lambda: (len, "kind", "sum", active_trace),
        "Operator": lambda: (None, len, True),
        "dispatch": lambda: (OPS["add"], [asarray(1.0).handle, rng.choice([1, 2.5, True, inputs.number(rng)])]),
        "pack": fusion,
        "unpack": lambda: fusion()[::-1],
    }


def _spoil(rng, name, arguments):
    kept = _KEPT.get(name, [])
    if not (free := [at for at in range(len(arguments)) if at not in kept]) or rng.random() < 0.1:
        return rng.choice([arguments[:-1], (*arguments, None)])
    at = rng.choice(free)
    return (*arguments[:at], inputs.spoiled(rng, arguments[at]), *arguments[at + 1 :])


def calls(rng):
    """A thread keeps the allocator that it adopts, so each case has a thread of its own."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_make_calls, rng).result()


def _make_calls(rng):
    x, plan, accepted = inputs.array(rng), Plan(), 0
    plan.copy(OUTPUT, INPUT, 8)
    call = extension.PreparedCall(engines.SIGNATURE, False, plan.encode(), b"", False, 0, 0, 2)
    size = rng.choice(
        [0, 1, 4096, 2 * (extension.RING_HEAD_BYTES + (2 << 16)), 2 * (extension.RING_HEAD_BYTES + (3 << 16))]
    )
    with Peer(shared=rng.random() < 0.7) as peer, anonymous_file("any", size) as file, encrypted_pair() as (link, far):
        far.sendall(bytes(rng.choice([0, 1, 20_000])))
        peer.send(b"".join(engines.record(number=number) for number in range(1, 40)))
        owners = {"": extension, "Lane": peer.lane, "Session": link.session, "Engine": engines.engine_for([peer])}
        owners["Outbox"] = extension.Outbox(peer.lane)
        makers = _sound_arguments(rng, peer, link, file, x, call)
        assert makers.keys() == exported(), f"{exported() - makers.keys()} need sound arguments here"
        for name in rng.choices([*makers, *["Engine.remember", "Engine.call", "Lane.read"] * 4], k=20):
            try:
                arguments = makers[name]()
                if rng.random() < 0.5:
                    arguments = _spoil(rng, name, arguments)
            except MemoryError:  # under a small budget
                continue
            kind, _, attribute = name.rpartition(".")
            owner = owners[kind]
            with contextlib.suppress(*_REFUSALS):
                if isinstance(getattr(type(owner), attribute, None), types.MemberDescriptorType):
                    (setattr if arguments else delattr)(owner, attribute, *arguments)
                elif name == "memory_file":
                    os.close(extension.memory_file(*arguments))
                else:
                    getattr(owner, attribute)(*arguments)
                accepted += 1
    return "mostly accepted" if accepted > 10 else "mostly refused"
