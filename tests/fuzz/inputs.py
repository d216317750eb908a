"""Makers of odd values. Each takes the case's random generator."""

import json
import math

import numpy as np

from eagermesh.core.dtypes import DTYPES

EDGES = sorted(
    {-1, -2, -(1 << 31), -(1 << 63)}
    | {(1 << power) + step for power in (0, 3, 4, 6, 7, 12, 15, 16, 17, 21, 31, 32, 56, 62, 63) for step in (-1, 0, 1)}
    | {120, 121, (1 << 64) - 1}
)
SECONDS = [0, 0.0, 1e-5, -1.0, -1e300, -math.inf]
_FOREIGN_DTYPES = ["O", "U3", "S0", "V5", ">f4", "M8[s]", "g", "q", "i4,O", "T"]


def number(rng):
    return rng.choice(EDGES) if rng.random() < 0.5 else rng.randrange(-1, 18)


def word(rng, size=8):
    return (number(rng) % (1 << 8 * size)).to_bytes(size, "little")


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size = rng.randrange(min(len(data), rng.choice([24, 128, 1 << 20])) + 1), rng.choice([1, 4, 8])
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = rng.randbytes(size)
            case 2:
                del data[at : at + size]
            case 3:
                data[at : at + 1] = rng.randbytes(1)
            case _:
                at -= at % size
                data[at : at + size] = word(rng, size)
    return bytes(data)


def plain_array(rng):
    shape = rng.choice([(), (0,), (1,), (3, 0, 2), (2, 3), (1,) * 64, (rng.randrange(600),), (rng.randrange(40_000),)])
    return np.ones(shape, rng.choice(DTYPES))


def array(rng):
    plain = plain_array(rng)
    match rng.randrange(12):
        case 0 | 1:
            return np.zeros(rng.choice([1, 6, 200]), rng.choice(_FOREIGN_DTYPES))
        case 2:
            return plain.reshape(-1)[:: rng.choice([-1, 2])]
        case 3:
            return np.broadcast_to(plain, plain.shape)
        case 4:
            return np.ndarray(plain.shape, plain.dtype, bytearray(plain.nbytes + 1), 1)
        case 5:
            return np.ma.array(np.ones(3))
    return plain


def junk(rng, depth=2):
    match rng.randrange(7 if depth else 5):
        case 0:
            return number(rng)
        case 1:
            return rng.choice([None, True, object(), int, 1 << 200, 1j, "", "\ud800", "x" * 65, *SECONDS])
        case 2:
            return rng.randbytes(rng.randrange(50))
        case 3:
            return array(rng)
        case 4:
            return np.dtype(rng.choice([*DTYPES, *_FOREIGN_DTYPES]))
    return rng.choice([tuple, list])(junk(rng, depth - 1) for _ in range(rng.randrange(6)))


def spoiled(rng, value, replacement=junk):
    """Nested tuples and lists with one part replaced, dropped or repeated."""
    if not isinstance(value, tuple | list) or not value or rng.random() < 0.1:
        return mutated(rng, value) if isinstance(value, bytes) and rng.random() < 0.7 else replacement(rng)
    parts, at = list(value), rng.randrange(len(value))
    parts[at : at + 1] = rng.choice([[], [parts[at]] * 2, *[[spoiled(rng, parts[at], replacement)]] * 8])
    return tuple(parts) if isinstance(value, tuple) else parts


def json_junk(rng):
    others = [None, True, 1.5, math.inf, "", "array", "set", "dict", "int", {}, {"a": 1}, [], [[]], 1 << 70]
    return rng.choice([number(rng), [number(rng) for _ in range(rng.choice([1, 2, 3, 70]))], rng.choice(others)])


def spoiled_json(rng, text):
    if rng.random() < 0.03:
        depth = rng.choice([40, 400, 900, 20_000])
        return b'["list",' * depth + b"0" + b"]" * depth
    return json.dumps(spoiled(rng, json.loads(text), json_junk)).encode()
