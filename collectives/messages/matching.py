"""Pairs messages with receives, first in, first out for each source and tag. There is no I/O here."""

import itertools
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass

from eagermesh.collectives.calls.values import Destination
from eagermesh.collectives.messages import message
from eagermesh.collectives.messages.message import Envelope, Tag
from eagermesh.collectives.messages.reader import Message
from eagermesh.core.deadline import Deadline
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import MismatchError


@dataclass(eq=False)
class Request:
    title: str
    sources: Collection[int]
    tag: Tag | None  # None takes no message, and only keeps its source being read
    deadline: Deadline
    destination: Destination | None = None
    outcome: Message | Exception | None = None

    @property
    def memory(self) -> Array | None:
        return self.destination.memory if self.destination else None

    def result(self) -> Message:
        assert self.outcome
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    def wants(self, source: int, tag: Tag) -> bool:
        return self.tag == tag and source in self.sources

    def misfit(self, envelope: Envelope) -> str | None:
        return self.destination.misfit(envelope.shape, envelope.dtype) if self.destination else None


class Matcher:
    def __init__(self) -> None:
        self.waiting: list[Request] = []
        self.stored_cost: Counter[int] = Counter()
        self._stored: dict[tuple[int, Tag | None], deque[tuple[int, Message]]] = {}
        self._arrivals = itertools.count()

    def post(self, request: Request) -> None:
        queues = [queue for source in request.sources if (queue := self._stored.get((source, request.tag)))]
        if not queues:
            self.waiting.append(request)
            return
        queue = min(queues, key=lambda queue: queue[0][0])
        oldest = queue[0][1]
        if self._offer(oldest, request):
            queue.popleft()
            self.stored_cost[oldest.source] -= oldest.envelope.cost
            if not queue:
                del self._stored[oldest.source, request.tag]

    def first_to_want(self, source: int, tag: Tag) -> Request | None:
        return next((request for request in self.waiting if request.wants(source, tag)), None)

    def admits(self, source: int, envelope: Envelope) -> bool:
        if self.stored_cost[source] + envelope.cost <= message.BUFFER_LIMIT:
            return True
        return any(source in request.sources and request.tag in (None, envelope.tag) for request in self.waiting)

    def deliver(self, arrived: Message) -> None:
        while request := self.first_to_want(arrived.source, arrived.envelope.tag):
            self.waiting.remove(request)
            if self._offer(arrived, request):
                return
        self._stored.setdefault((arrived.source, arrived.envelope.tag), deque()).append((next(self._arrivals), arrived))
        self.stored_cost[arrived.source] += arrived.envelope.cost

    def withdraw(self, request: Request, error: Exception) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
            request.outcome = error

    def put_back(self, taken: Message) -> None:
        if self.first_to_want(taken.source, taken.envelope.tag):
            self.deliver(taken)
            return
        self._stored.setdefault((taken.source, taken.envelope.tag), deque()).appendleft((-1, taken))
        self.stored_cost[taken.source] += taken.envelope.cost

    def clear(self) -> None:
        self._stored.clear()
        self.stored_cost.clear()

    @staticmethod
    def _offer(offered: Message, request: Request) -> bool:
        if misfit := request.misfit(offered.envelope):
            request.outcome = MismatchError(f"{request.title}: the message has {misfit}; it can still be received")
        else:
            request.outcome = offered
        return not misfit
