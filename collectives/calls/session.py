"""One collective on one rank, as the code of a call sees it."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias

from eagermesh.collectives.algorithms.plan import Plan, Recipe
from eagermesh.collectives.algorithms.topology import Topology
from eagermesh.collectives.calls.mismatch import require_agreement
from eagermesh.collectives.calls.opaque import is_opaque
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.calls.values import TensorFactory
from eagermesh.collectives.engines import backend
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import Error, internal_error


class Method(NamedTuple):
    """How to plan a call: `algorithm(topology, rank, *arguments)`, and the arithmetic of its REDUCE steps."""

    algorithm: Callable[..., Recipe]
    arguments: tuple[Hashable, ...] = ()
    dtype: int = 0
    reduction: int = 0


class Statement(NamedTuple):
    """What one rank said in an opening that did not match."""

    signature: Signature
    attachment: bytes


class Withdrawals(Protocol):
    """What a call needs of `state.roster.Roster`."""

    rank: int

    def withdrawal(self, title: str, number: int, ranks: Sequence[int], /) -> Error | None: ...


def _no_steps(topology: Topology, rank: int) -> Recipe:
    return Recipe(Plan())


OPENING_ONLY = Method(_no_steps)


@lru_cache(maxsize=1024)
def _prepare(
    topology: Topology, rank: int, signature: Signature, method: Method, in_full: bool = False
) -> backend.PreparedCall:
    encoded = (signature.abridged() if topology.is_large and not in_full else signature).encode()
    try:
        recipe = method.algorithm(topology, rank, *method.arguments)
        return backend.make_call(encoded, recipe, method.dtype, method.reduction, topology.size)
    except (Error, MemoryError):
        raise
    except Exception as error:  # the call has checked its arguments by now
        raise internal_error(f"{signature.kind} could not be planned: {error!r}") from error


class Session:
    """A call has one opening, or more if ranks must learn something first. All bear the call's number."""

    def __init__(
        self,
        engine: backend.Engine,
        channel_key: int,
        topology: Topology,
        roster: Withdrawals,
        name: str | None,
        make_tensor: TensorFactory,
        deadline: Deadline,
        records: list[tuple[bytes, bytes]] | None,
    ) -> None:
        self.topology, self.rank, self.size = topology, roster.rank, topology.size
        self._channel_key, self._roster = channel_key, roster
        self.name, self.make_tensor, self.deadline = name, make_tensor, deadline
        self.owes_opening = records is None  # peers will wait for a record from this rank
        self.in_step = records is None  # an error now leaves this rank and its peers at the same point
        self.is_repeatable = True  # its signature follows from `x` alone
        self.located: Array | None = None  # the values of a minloc or maxloc, which the engine can pair by itself
        self._only_exchange: tuple[backend.PreparedCall, Sequence[Array], Sequence[Array]] | None = None
        self._engine, self._records, self._opened = engine, records, records is not None

    @property
    def label(self) -> str:
        """Once the call has opened, this is the same on every rank, and no other call's."""
        return f"{self._channel_key}:{self._engine.number}"

    def withdrawal(self, kind: str, ranks: Sequence[int]) -> Error | None:
        """For a wait outside the engine: an error if one of those ranks has given up on this call."""
        return self._roster.withdrawal(f"{kind} #{self._engine.number}", self._engine.number, ranks)

    def exchange(
        self, signature: Signature, method: Method, inputs: Sequence[Array] = (), outputs: Sequence[Array] = ()
    ) -> list[Statement] | None:
        """Runs the plan if all ranks give the same signature. Otherwise returns what each of them said."""
        records, self._records, self._only_exchange = self._records, None, None
        if records is None:  # or else the engine's shortcut has made this very opening
            call = _prepare(self.topology, self.rank, signature, method)
            continues, self._opened = self._opened, True
            self.owes_opening = self.in_step = False
            records = self._engine.run(call, tuple(inputs), tuple(outputs), continues)
            self._only_exchange = None if continues or records else (call, inputs, outputs)
        statements = _statements_in(records or ())
        if any(statement.signature.digest for statement in statements):  # which every rank sees alike
            call = _prepare(self.topology, self.rank, signature, OPENING_ONLY, in_full=True)
            pairs = zip(_statements_in(self._engine.run(call, (), (), True) or ()), statements, strict=True)
            statements = [Statement(whole.signature, first.attachment) for whole, first in pairs]
        self.in_step = True
        return statements or None

    def agree(
        self, signature: Signature, method: Method, inputs: Sequence[Array] = (), outputs: Sequence[Array] = ()
    ) -> None:
        if statements := self.exchange(signature, method, inputs, outputs):
            self.compare([statement.signature for statement in statements])
            raise AssertionError("signatures differed in bytes, but in no field")

    def compare(self, signatures: Sequence[Signature], any_length: bool = False) -> None:
        require_agreement(signatures, self._engine.number, any_length)

    def expect_another_exchange(self) -> None:
        """Says that every rank will make another exchange, so that a failure before it is told to the peers."""
        self.owes_opening = True

    def refuse(self, kind: str, reason: Any) -> None:
        self.exchange(Signature(kind, refusal=str(reason)[:2000]), OPENING_ONLY)
        self._only_exchange = None

    def remember(self, kind: object, variant: object, x: Any, result: Any) -> None:
        """Lets the engine repeat the call alone, if it went in one exchange straight from `x` to the result."""
        if self._only_exchange and self.is_repeatable:
            call, inputs, outputs = self._only_exchange
            if (values := self.located) is not None:
                if bool(outputs) == (result is not None):
                    self._engine.remember(kind, variant, values, self.name, call, values if outputs else None)
                return
            # The engine tells dtypes apart by NumPy's number for them, which all structured dtypes share.
            if (
                _consists_of(x, inputs)
                and _consists_of(result, outputs)
                and not (inputs and is_opaque(inputs[0].dtype))
            ):
                self._engine.remember(kind, variant, x, self.name, call, result)


# A collective is a function of (session, variant, x, out), which checks its arguments, states its signature and
# names its algorithm. The variant holds its options: None, the only one, or a tuple of them. If it makes one exchange
# straight from `x` to its result, the engine repeats it without Python whenever the variant, name, dtype and shape are
# the same.
Kind: TypeAlias = Callable[[Session, Any, Any, Any], Any]


def _statements_in(records: Sequence[tuple[bytes, bytes]]) -> list[Statement]:
    signatures = {said: Signature.decode(said) for said in {said for said, _ in records}}
    return [Statement(signatures[said], attached) for said, attached in records]


def _consists_of(value: Any, arrays: Sequence[Array]) -> bool:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return len(items) == len(arrays) and all(map(operator.is_, items, arrays))
