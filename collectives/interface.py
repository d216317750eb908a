"""The collectives as users spell them, for a group and for its background alike."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, TypeVar

from eagermesh.collectives.calls.broadcast import broadcast, broadcast_object
from eagermesh.collectives.calls.gather import all_gather, all_gather_object, gather
from eagermesh.collectives.calls.reduce import all_reduce, barrier, reduce, reduce_scatter
from eagermesh.collectives.calls.scan import exscan, scan
from eagermesh.collectives.calls.scatter import all_to_all, scatter
from eagermesh.collectives.calls.split import split
from eagermesh.collectives.generations.succession import Succession
from eagermesh.collectives.messages.messenger import Messenger
from eagermesh.collectives.sequencing.dropped import Keeper
from eagermesh.collectives.sequencing.participant import Participant
from eagermesh.collectives.state.rank import RankState
from eagermesh.collectives.state.tensor_support import active_trace, refuse_in_trace
from eagermesh.core.internal import Internal
from eagermesh.native.loader import IS_NATIVE

if IS_NATIVE:
    from eagermesh.native.extension import CollectiveMethod

_Method = TypeVar("_Method", bound=Callable[..., Any])
_tracing = active_trace.get


def _without_a_frame(kind: Any) -> Callable[[_Method], _Method]:
    """Replaces a method with C code that does the same, but saves the cost of a Python frame.

    The method must do nothing but issue `kind`, with its `op` or `root` as the variant: most calls never run its body.
    """

    def wrap(method: Any) -> Any:
        if not IS_NATIVE:
            return method
        (default_variant,) = method.__defaults__
        stand_in = CollectiveMethod(method, kind, default_variant, active_trace)
        return update_wrapper(stand_in, method)

    return wrap


class GroupBase(Internal):
    """What our other modules use of a group, or of its background."""

    participant: Participant
    state: RankState
    messenger: Messenger
    succession: Succession  # only a group has one
    keeper: Keeper | None  # and only a subgroup's is not None
    # issue(kind, variant, x, out, name, timeout) makes any collective. See `calls.session.Kind`.
    issue: Callable[[Any, Any, Any, Any, Any, Any], Any]


class Collectives(GroupBase):
    def __init__(self, participant: Participant, issue: Callable[[Any, Any, Any, Any, Any, Any], Any]) -> None:
        self.participant, self.issue = participant, issue
        self.state, self.messenger = participant.state, participant.messenger

    @_without_a_frame(all_reduce)
    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Reduces `x` over all ranks by sum, mean, prod, min, max, any, all, band, bor or bxor. `out=x` works in place.

        With minloc or maxloc, `x` and the result are a pair (values, locations).
        """
        return (self._trace if _tracing() else self.issue)(all_reduce, op, x, out, name, timeout)

    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Like `all_reduce`, but only the root gets the result, and the others None."""
        return (self._trace if _tracing() else self.issue)(reduce, (op, root), x, out, name, timeout)

    @_without_a_frame(reduce_scatter)
    def reduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Reduces `x`, and gives rank i piece i of `np.array_split`."""
        return (self._trace if _tracing() else self.issue)(reduce_scatter, op, x, out, name, timeout)

    @_without_a_frame(scan)
    def scan(
        self, x: Any, op: str = "sum", *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Gives rank i the reduction over ranks 0 to i."""
        return (self._trace if _tracing() else self.issue)(scan, op, x, out, name, timeout)

    @_without_a_frame(exscan)
    def exscan(
        self, x: Any, op: str = "sum", *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Gives rank i the reduction over the ranks before it. Rank 0 gets the op's identity, such as 0 for a sum."""
        return (self._trace if _tracing() else self.issue)(exscan, op, x, out, name, timeout)

    @_without_a_frame(broadcast)
    def broadcast(
        self, x: Any, root: int = 0, *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Gives every rank a copy of the root's `x`. The others may pass None."""
        return (self._trace if _tracing() else self.issue)(broadcast, root, x, out, name, timeout)

    def all_gather(
        self, x: Any, *, stack: bool = False, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Joins the ranks' arrays along axis 0, whose lengths may differ, or stacks them on a new axis."""
        return (self._trace if _tracing() else self.issue)(all_gather, 1 if stack else 0, x, out, name, timeout)

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        stack: bool = False,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Like `all_gather`, but only the root gets the result, and the others None. Objects give a list."""
        return (self._trace if _tracing() else self.issue)(gather, (root, 1 if stack else 0), x, out, name, timeout)

    def all_to_all(
        self, xs: Sequence[Any], *, out: Any = None, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """Sends `xs[i]` to rank i, and returns the list of what each rank had for this one."""
        return (self._trace if _tracing() else self.issue)(all_to_all, None, xs, out, name, timeout)

    def scatter(
        self,
        xs: Sequence[Any] | None,
        *,
        root: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Gives rank i the root's `xs[i]`, an array or an object. The others may pass None."""
        return (self._trace if _tracing() else self.issue)(scatter, root, xs, out, name, timeout)

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> Any:
        """Ends once every rank has called it."""
        return (self._trace if _tracing() else self.issue)(barrier, None, None, None, name, timeout)

    def broadcast_object(self, x: Any, root: int = 0, *, name: str | None = None, timeout: float | None = None) -> Any:
        """A copy of the root's None, bool, number, text, bytes, array, or container of them."""
        return (self._trace if _tracing() else self.issue)(broadcast_object, root, x, None, name, timeout)

    def all_gather_object(self, x: Any, *, name: str | None = None, timeout: float | None = None) -> Any:
        """The list of every rank's object."""
        return (self._trace if _tracing() else self.issue)(all_gather_object, None, x, None, name, timeout)

    def split(
        self, color: int | str | None, key: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> Any:
        """A new group of the ranks that gave this color, in order of key and then rank. Color None gives None."""
        form = partial(self.participant.form_part, is_droppable=True)
        return (self._trace if _tracing() else self.issue)(split, (color, key), form, None, name, timeout)

    def _trace(self, kind: Any, *arguments: Any) -> Any:
        refuse_in_trace(f"{kind.__name__} in the background")
