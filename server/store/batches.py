"""Gathers the commands that reach a leader while it is busy, so that they share one round trip to every task."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from eagermesh.protos import store_pb2 as pb
from eagermesh.server.rpc import event_loop

# Gives a result for each command, or None if they may or may not have taken effect.
Commit: TypeAlias = Callable[[Sequence[pb.StoreCommand]], Awaitable[Sequence[pb.StoreResult] | None]]
_Answer: TypeAlias = asyncio.Future[pb.StoreResult | None]


class Batches:
    """Belongs to the loop. One batch is under way at a time, and a lone command waits for no other."""

    def __init__(self, commit: Commit) -> None:
        self._commit = commit
        self._waiting: dict[_Answer, pb.StoreCommand] = {}
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, command: pb.StoreCommand) -> pb.StoreResult | None:
        """Cancelling this withdraws the command, unless its batch has begun."""
        answer: _Answer = asyncio.get_running_loop().create_future()
        self._waiting[answer] = command
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)

    async def close(self) -> None:
        if self._worker:
            await event_loop.cancel(self._worker)
        _settle(list(self._waiting), None)

    async def _work(self) -> None:
        while self._waiting:
            batch, self._waiting, results = self._waiting, {}, None
            try:
                results = await self._commit(list(batch.values()))
            except Exception as error:
                for answer in batch:
                    if not answer.done():
                        answer.set_exception(error)
            finally:
                _settle(list(batch), results)


def _settle(answers: Sequence[_Answer], results: Sequence[pb.StoreResult] | None) -> None:
    for position, answer in enumerate(answers):
        if not answer.done():
            answer.set_result(results[position] if results else None)
