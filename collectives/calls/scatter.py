"""The collectives that take one array for each rank. See `session.Kind` for the form of a call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagermesh.collectives.algorithms import exchanging
from eagermesh.collectives.algorithms.choice import Algorithm, choose
from eagermesh.collectives.calls import objects
from eagermesh.collectives.calls.session import OPENING_ONLY, Method, Session, Statement
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.calls.table import Collective, Moving, Options, Peers, Takes, define
from eagermesh.collectives.calls.values import Destination, Flavour, Value, any_overlap, checked_rank, take_to_move
from eagermesh.core.dtypes import Array, DType
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops.gradient import Call, Gradients, Namespace, Tensor
from eagermesh.core.ops.op import Spec
from eagermesh.core.ops.partial import NOTHING
from eagermesh.core.ops.terms import flattened
from eagermesh.core.tensor_like import TensorLike
from eagermesh.native import pool

# As an all_to_all's flavour: this rank has an `out`, which fits if all ranks' shapes are alike, or not.
_OUT_FITS, _OUT_IS_UNEVEN = 1, 2
_OUT_FOR_OBJECTS = "the root gave scatter objects, which out cannot hold; call it without out="


def all_to_all(session: Session, variant: None, xs: Any, out: Any) -> Any:
    values, rank = _arrays_of(_one_for_each(xs, session.size)), session.rank
    arrays, brief = [value.array for value in values], Signature("all_to_all", session.name)
    rooms = [] if out is None else _rooms_in(out, session.size)
    signature, sent = _describe(brief, arrays), tuple(each.nbytes for each in arrays)
    shape, dtype = arrays[rank].shape, arrays[rank].dtype  # of each result, if all ranks' shapes are alike
    if rooms and not any(room.misfit(shape, dtype) for room in rooms):
        signature, results = signature._replace(flavour=_OUT_FITS), _memory_of(rooms, arrays)
        session.is_repeatable = False
    else:
        signature = signature._replace(flavour=_OUT_IS_UNEVEN) if rooms else signature
        results = [pool.empty(shape, dtype) for _ in arrays]
    method = Method(exchanging.all_to_all, (sent, (sent[rank],) * session.size, sum(sent), max(sent)))
    if statements := session.exchange(signature, method, arrays, results):
        session.compare([statement.signature._replace(shape=None) for statement in statements])
        offers = [_Offer(statement, session.size) for statement in statements]
        most = max(sum(offer.sizes) for offer in offers)
        attached = choose(session.topology, most) is Algorithm.ATTACHED
        if goes_on := not attached or any(statement.signature.flavour for statement in statements):
            session.expect_another_exchange()
        _require_fit(rooms, [offer.shapes[rank] for offer in offers], dtype)
        if attached:
            results, method = [offer.attached_for(rank) for offer in offers], OPENING_ONLY
        else:
            results = _memory_of(rooms, arrays) if rooms else [offer.empty_for(rank) for offer in offers]
            longest = max(max(offer.sizes) for offer in offers)
            method = Method(exchanging.all_to_all, (sent, tuple(each.nbytes for each in results), most, longest))
        if goes_on:
            session.agree(brief, method, arrays, results)
    if not rooms:
        return list(map(Value.like, values, results))
    _require_fit(rooms, [result.shape for result in results], dtype)
    for room, result in zip(rooms, results, strict=True):
        room.fill(result)
    return out


def scatter(session: Session, root: int, xs: Any, out: Any) -> Any:
    """A rank other than the root states the form of its `out`, if it has one, so that every rank can check it."""
    root, rank = checked_rank(root, session.size, "root"), session.rank
    signature = brief = Signature("scatter", session.name, root=root)
    rooms, values, arrays = [] if out is None else [Destination(out)], [], []
    if rank == root:
        if has_objects(xs := _one_for_each(xs, session.size)):
            if rooms:
                raise InvalidArgumentError(_OUT_FOR_OBJECTS)
            arrays, flavour = [objects.encode(x, keep_kinds=True) for x in xs], objects.AS_OBJECT
        else:
            values = _arrays_of(xs)
            arrays, flavour = [value.array for value in values], values[0].flavour
        _require_fit(rooms, [arrays[rank].shape], arrays[rank].dtype)
        signature, sizes = _describe(brief, arrays)._replace(flavour=flavour), tuple(array.nbytes for array in arrays)
        [result] = _memory_of(rooms, arrays) or [pool.empty(arrays[rank].shape, arrays[rank].dtype)]
        statements = session.exchange(signature, Method(exchanging.scatter, (sizes, root)), arrays, [result])
    elif rooms:
        session.is_repeatable, [result] = False, _memory_of(rooms, [])
        method = Method(exchanging.scatter, ((result.nbytes,) * session.size, root))
        statements = session.exchange(_describe(brief, [result]), method, [], [result])
    else:
        statements = session.exchange(brief, OPENING_ONLY)
    if statements:
        session.compare([statement.signature._replace(dtype=None, shape=None) for statement in statements])
        signature, offer = statements[root].signature, _Offer(statements[root], session.size)
        _compare_outs(session, statements, root, offer)
        if choose(session.topology, sum(offer.sizes)) is Algorithm.ATTACHED:
            result = offer.attached_for(rank)
        else:
            session.expect_another_exchange()
            result = result if rooms else offer.empty_for(rank)
            session.agree(brief, Method(exchanging.scatter, (offer.sizes, root)), arrays, [result])
    if rooms:
        return rooms[0].fill(result)
    if signature.flavour == objects.AS_OBJECT:
        return objects.decode(result, session.make_tensor)
    return values[rank].like(result) if values else Flavour(signature.flavour).restore(result, session.make_tensor)


def has_objects(xs: Any) -> bool:
    """Values that do not all have one dtype also travel as objects, and so arrive as they were."""
    if isinstance(xs, np.ndarray):
        return bool(xs.ndim) and objects.is_object(xs)
    if not isinstance(xs, list | tuple):
        return False
    return any(map(objects.is_object, xs)) or len(set(map(_dtype_of, xs))) > 1


def _dtype_of(x: Any) -> DType:
    """Without fetching a tensor or copying an array."""
    is_plain = isinstance(x, TensorLike) or (isinstance(x, np.ndarray) and x.dtype.isnative)
    dtype: DType = x.dtype if is_plain else take_to_move(x).array.dtype
    return dtype


def _compare_outs(session: Session, statements: Sequence[Statement], root: int, offer: "_Offer") -> None:
    def refusal(rank: int, stated: Signature) -> str | None:
        if rank == root or stated.dtype is None:
            return None
        if statements[root].signature.flavour == objects.AS_OBJECT:
            return _OUT_FOR_OBJECTS
        if (stated.dtype, stated.shape) == (offer.dtype, offer.shapes[rank]):
            return None
        return f"the result is {offer.dtype} {offer.shapes[rank]}, but out is {stated.dtype} {stated.shape}"

    refusals = [refusal(rank, stated) for rank, (stated, _) in enumerate(statements)]
    if any(refusals):
        session.compare([Signature("scatter", refusal=each) for each in refusals])


def _one_for_each(xs: Any, size: int, role: str = "") -> Any:
    if not (isinstance(xs, list | tuple) or (isinstance(xs, np.ndarray) and xs.ndim)):
        raise InvalidArgumentError(f"expected a list with one array for each rank{role}, not {type(xs).__name__}")
    if len(xs) != size:
        advice = f"; np.array_split(x, {size}) divides an array" * isinstance(xs, np.ndarray)
        raise InvalidArgumentError(f"expected one array for each of {size} ranks{role}, not {len(xs)}{advice}")
    return xs


def _arrays_of(xs: Any) -> list[Value]:
    if isinstance(xs, np.ndarray) and xs.ndim == 1 and xs.dtype.kind in "SU":  # whose scalars would each be trimmed
        return [take_to_move(xs[at, ...])._replace(flavour=Flavour.NUMPY_SCALAR) for at in range(len(xs))]
    values = [take_to_move(x) for x in xs]
    if len(dtypes := {value.array.dtype for value in values}) > 1:
        raise InvalidArgumentError(f"the arrays must have one dtype, not {' and '.join(sorted(map(str, dtypes)))}")
    return values


def _rooms_in(out: Any, size: int) -> list[Destination]:
    _one_for_each(out, size, " as out")
    return [Destination(out[rank, ...] if isinstance(out, np.ndarray) else out[rank]) for rank in range(size)]


def _require_fit(rooms: Sequence[Destination], shapes: Sequence[tuple[int, ...]], dtype: DType) -> None:
    for rank, (room, shape) in enumerate(zip(rooms, shapes, strict=False)):
        if misfit := room.misfit(shape, dtype):
            raise InvalidArgumentError(f"the result{f' from rank {rank}' * (len(rooms) > 1)} has {misfit}")


def _memory_of(rooms: Sequence[Destination], inputs: Sequence[Array]) -> list[Array]:
    """Where the results may be written while peers still read the inputs."""
    if not rooms:
        return []
    memories = [room.memory for room in rooms]
    if any_overlap([*inputs, *memories]):
        memories = [None] * len(rooms)
    return [
        pool.empty(room.shape, room.dtype) if memory is None else memory
        for room, memory in zip(rooms, memories, strict=True)
    ]


def _describe(signature: Signature, arrays: Sequence[Array]) -> Signature:
    shapes = tuple(array.shape for array in arrays)
    signature = signature._replace(dtype=arrays[0].dtype)
    return signature._replace(shape=shapes[0]) if len(set(shapes)) == 1 else signature._replace(shapes=shapes)


class _Offer:
    """The arrays that one rank said it has."""

    def __init__(self, statement: Statement, size: int) -> None:
        signature, self._attachment = statement
        assert signature.dtype is not None
        self.dtype, self.shapes = signature.dtype, signature.shapes or (signature.shape or (),) * size
        self.sizes = tuple(math.prod(shape) * self.dtype.itemsize for shape in self.shapes)

    def empty_for(self, rank: int) -> Array:
        return pool.empty(self.shapes[rank], self.dtype)

    def attached_for(self, rank: int) -> Array:
        return np.ndarray(self.shapes[rank], self.dtype, self._attachment, sum(self.sizes[:rank])).copy()


def _scatter_gradient(xp: Namespace, peers: Peers, call: Call, options: Options, gs: list[Tensor]) -> Gradients:
    [g], root = gs, options["root"]
    nothing = flattened(xp, g)[:0]
    got = peers.call("all_to_all", [g if rank == root else nothing for rank in range(peers.size)])
    return [peers.only_on(root, part, x) for part, x in zip(got, call.inputs, strict=True)]


_DEALT = Moving(
    route=lambda rows, options: [[x] for x in rows[options["root"]]],
    infer_local=lambda own, rank, options: [own[rank] if rank == options["root"] else NOTHING],
)
_TRANSPOSED = Moving(
    route=lambda rows, options: list(zip(*rows, strict=True)),
    infer_local=lambda own, rank, options: [Spec(NOTHING.shape, spec.dtype) for spec in own],
)

define(
    Collective(
        scatter,
        code=7,
        takes=Takes.PER_RANK,
        options=("root",),
        only_root_gives=True,
        has_objects=has_objects,
        size_power=-1,
        rules=_DEALT,
        gradient=_scatter_gradient,
    )
)
define(
    Collective(
        all_to_all,
        code=8,
        takes=Takes.PER_RANK,
        gives_per_rank=True,
        rules=_TRANSPOSED,
        gradient=lambda xp, peers, call, options, gs: peers.call("all_to_all", gs),
    )
)
