"""Any bytes on a relay's links, from which the native relay and the portable one must hear the same."""

import contextlib
import socket

from eagermesh.collectives.state.relay import portable_relay
from eagermesh.collectives.state.relay.flood import Frame, take_frames
from eagermesh.links import portable_lane
from eagermesh.links.wire import encode_note
from eagermesh.native import extension
from eagermesh.native.codes import Framing
from tests.fuzz import inputs

_SIZE = 4


def relayed_frames(rng):
    def frame():
        origin, serial, subject = rng.randrange(_SIZE), rng.randrange(9), rng.randrange(_SIZE)
        body = rng.randbytes(rng.choice([0, 9, 5000]))
        return Frame(origin, serial, subject, rng.choice(list(Framing)), body).encode()

    data = b"".join(frame() if rng.random() < 0.9 else encode_note({}) for _ in range(rng.randrange(12)))
    if data and rng.random() < 0.7:
        data = bytes(inputs.mutated(rng, data))[:60_000]
    native = _hear(extension.Relay, extension.Lane, data)
    assert native == _hear(portable_relay.Relay, portable_lane.Lane, data)
    return "heard some" if len(native) > 1 else "heard none"


def _hear(relay_type, lane_type, data):
    with contextlib.ExitStack() as cleanup:
        relay = cleanup.enter_context(contextlib.closing(relay_type(0, _SIZE)))
        (near, far), (onward, _) = (map(cleanup.enter_context, socket.socketpair()) for _ in range(2))
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        relay.attach(2, lane_type(onward.fileno()))
        relay.attach(1, lane_type(near.fileno()))
        return list(take_frames(bytearray(relay.take()), _SIZE))
