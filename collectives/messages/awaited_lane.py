"""What an outbox writes to while its link is being opened."""

from eagermesh.core.concurrency.condition import Condition
from eagermesh.core.dtypes import Array
from eagermesh.links.lanes import Lane


class AwaitedLane:
    """Until it is settled it acts like a lane that is full, so that what is sent is stored."""

    def __init__(self, lane: Lane | None) -> None:
        self.lane, self.is_settled = lane, lane is not None
        self.writing = False
        self._changed = Condition()

    def settle(self, lane: Lane | None) -> None:
        with self._changed:
            if not self.is_settled:
                self.lane, self.is_settled = lane, True
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.is_settled, seconds)

    def write(self, parts: tuple[Array, ...], done: Array, patience: float) -> bool:
        if not self.wait(patience):
            return False
        if not self.lane:
            raise ConnectionError("it could not be opened")
        return self.lane.write(parts, done, patience)

    def close(self) -> None:
        self.settle(None)
        if self.lane:
            self.lane.close()
