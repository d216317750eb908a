"""Device names, whole and partial."""

import re
from typing import NamedTuple, Self

from eagermesh.core.errors import InvalidArgumentError

_NAME = re.compile(
    r"(?:/job:(?P<job>[^/:\s]+))?(?:/replica:(?P<replica>\d{1,9}))?(?:/task:(?P<task>\d{1,9}))?"
    r"(?:/(?:device:)?(?!job:|replica:|task:|device:)(?P<kind>[A-Za-z]+):(?P<index>\d{1,9}))?",
    re.ASCII,
)


class DeviceName(NamedTuple):
    """A part that is None is left open."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    kind: str | None = None
    number: int | None = None

    @classmethod
    def parse(cls, text: object) -> Self:
        found = _NAME.fullmatch("/" + text.removeprefix("/")) if isinstance(text, str) else None
        if not found:
            raise InvalidArgumentError(
                f"{text!r} is not a device name; write '/job:worker/replica:0/task:1/device:CPU:0', "
                "or some of those parts in that order, such as '/job:worker/task:1'"
            )
        replica, task, number = (int(part) if part else None for part in found.group("replica", "task", "index"))
        return cls(found["job"], replica, task, found["kind"] and found["kind"].upper(), number)

    def within(self, outer: "DeviceName") -> "DeviceName":
        """This name, with its open parts taken from an enclosing scope's."""
        return outer._replace(**{part: value for part, value in self._asdict().items() if value is not None})

    def matches(self, whole: "DeviceName") -> bool:
        return self.within(whole) == whole

    def __str__(self) -> str:
        parts = {"job": self.job, "replica": self.replica, "task": self.task, f"device:{self.kind}": self.number}
        return "".join(f"/{label}:{value}" for label, value in parts.items() if value is not None)


def cpu_of(task: str) -> DeviceName:
    return DeviceName.parse(f"{task}/device:CPU:0")
