"""An encrypted stream that is cut up, changed or stalled on its way, and read and written in odd sizes."""

import contextlib
import socket

import numpy as np

from eagermesh.links.lanes import socket_lane
from tests.fuzz import inputs
from tests.support.links import encrypted_pair

_SIZES = [0, 1, 2, 21, 8191, 8192, 16383, 16384, 16385, 16406, 40_000, 262_144, 262_145, 300_000]
_MARK = b"the end of the records"


def _drain(sock):
    data = bytearray()
    with contextlib.suppress(BlockingIOError):
        while piece := socket.socket.recv(sock, 1 << 20):
            data += piece
    return data


def _records_of(rng, near, far, parts):
    """Writes the parts, and takes their records off the wire before the other end's session sees them."""
    done, records, mark = np.zeros(1, np.int64), bytearray(), _MARK
    with contextlib.closing(socket_lane(near)) as lane:
        while not lane.write(parts, done, rng.choice(inputs.SECONDS)):
            records += _drain(far)
    while not records.endswith(_MARK):  # which goes around the session, and shows that the last record has arrived
        with contextlib.suppress(BlockingIOError):
            mark = mark[socket.socket.send(near, mark) :]
        records += _drain(far)
    return bytes(records.removesuffix(_MARK))


def tls_streams(rng):
    parts = tuple(np.frombuffer(rng.randbytes(rng.choice(_SIZES)), np.uint8) for _ in range(rng.randint(1, 4)))
    sent = b"".join(part.tobytes() for part in parts)
    with encrypted_pair() as (near, far), contextlib.closing(socket_lane(far)) as lane:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, rng.choice([32 << 10, 1 << 20]))
        genuine = _records_of(rng, near, far, parts)
        records = _changed(rng, genuine) if rng.random() < 0.6 else genuine
        got = _replay(rng, near, far, lane, records)
    assert sent.startswith(got)
    assert got == sent or records != genuine
    return "whole" if got == sent else "cut short"


def _changed(rng, records):
    at = rng.choice([0, rng.randrange(len(records) + 1), rng.randrange(len(records) // 16406 + 1) * 16406])
    return records[:at] + rng.choice([inputs.mutated(rng, records[at:]), records[at + 16406 :], records])


def _replay(rng, near, far, lane, records):
    got, rest, uses_lane = bytearray(), memoryview(records), False
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                rest = rest[socket.socket.send(near, rest[: rng.choice(_SIZES)]) :]
            if not rest:
                with contextlib.suppress(OSError):
                    near.shutdown(socket.SHUT_WR)
            into, done = np.empty(rng.choice(_SIZES[1:]), np.uint8), np.zeros(1, np.int64)
            if uses_lane := uses_lane or rng.random() < 0.1:
                lane.read((into,), done, 0)
            elif (count := far.session.read(far, into.data, rng.choice(inputs.SECONDS))) == 0:
                break
            else:
                done[0] = count or 0
            got += into[: done[0]].tobytes()
    return bytes(got)
