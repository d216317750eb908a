"""Lets tapes and forward accumulators see the ops that a thread or an asyncio task issues."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from eagermesh.client.devices import Handle, Operand


class Recorder(Protocol):
    def _record(self, name: str, operands: Sequence[Operand], attrs: str, outputs: Sequence[Handle], rule: Any) -> None:
        """`rule` is the gradient of something that is not in the op table, or else None."""


# Outermost first.
recorders: ContextVar[tuple[Recorder, ...]] = ContextVar("eagermesh recorders", default=())


def record(name: str, operands: Sequence[Operand], attrs: str, outputs: Sequence[Handle], rule: Any = None) -> None:
    for recorder in recorders.get():
        recorder._record(name, operands, attrs, outputs, rule)


@contextlib.contextmanager
def recording_by(chosen: tuple[Recorder, ...]) -> Iterator[None]:
    token = recorders.set(chosen)
    try:
        yield
    finally:
        recorders.reset(token)


def recorded_as_one(
    name: str, operands: Sequence[Operand], attrs: str, perform: Callable[[], list[Handle]], rule: Any = None
) -> list[Handle]:
    """Recorders see one op in place of those that `perform` issues."""
    if not recorders.get():
        return perform()
    with recording_by(()):
        outputs = perform()
    record(name, operands, attrs, outputs, rule)
    return outputs
