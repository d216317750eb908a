"""Stages that the ranks of a group pass or fail together."""

from collections.abc import Callable
from typing import Any

from eagermesh.collectives.group import Group
from eagermesh.core.errors import Error, InvalidArgumentError, error_from_name, error_name


class Ranks:
    """With no group, this process is the only rank."""

    def __init__(self, group: Group | None, call: str) -> None:
        if group is not None and not isinstance(group, Group):
            raise InvalidArgumentError(f"group must be a Group or None, not a value of type {type(group).__name__}")
        self._group, self._call = group, f"checkpoint.{call}"
        self.rank, self.size = (0, 1) if group is None else (group.rank, group.size)

    def each(self, stage: str, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If any rank's work raises, this raises on all, and the group stays usable."""
        if self._group is None:
            return [work()]
        result = failure = cause = None
        try:
            result = work()
        except Exception as error:
            cause, failure = error, (error_name(error), str(error) if isinstance(error, Error) else repr(error))
        except BaseException:
            self._group.abort()  # or the others would wait for a rank that has been interrupted
            raise
        outcomes = self._group.all_gather_object((result, failure), name=f"{self._call}: {stage}")
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise error_from_name(failure[0], f"{self._call} failed on rank {rank}: {failure[1]}") from cause
        return [result for result, _ in outcomes]

    def first(self, stage: str, work: Callable[[], Any]) -> Any:
        """Rank 0's result."""
        return self.each(stage, lambda: None if self.rank else work())[0]
