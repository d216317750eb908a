"""Commands that reach a leader together share its round trips, and a busy leader keeps its place."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from eagermesh.protos.store_pb2 import StoreCommand, StoreResult
from eagermesh.server.rpc import event_loop
from eagermesh.server.store import replica, service
from eagermesh.server.store.batches import Batches
from tests.collectives.store.test_store import job_of


def insert(number, value=b""):
    return StoreCommand(kind=StoreCommand.INSERT, key=str(number // 2), value=value, caller=str(number), serial=1)


def test_writes_that_come_together_reach_each_copy_in_one_update(monkeypatch):
    with job_of(3) as (groups, servers):
        groups[0].store.set("first", 1)
        replicas, updates = servers[0].store._replicas, []
        on_update = replica.Replica.on_update
        monkeypatch.setattr(replica.Replica, "on_update", lambda self, it: (updates.append(it), on_update(self, it))[1])

        async def write_at_once():
            await replicas.lead(StoreCommand())  # after which no copy lags
            updates.clear()
            return await asyncio.gather(*(replicas.lead(insert(number)) for number in range(200)))

        results = event_loop.run(servers[0].loop, write_at_once)
        assert [result.status for result in results] == [StoreResult.DONE, StoreResult.EXISTS] * 100
        assert {(len(update.commands), update.HasField("table")) for update in updates} == {(200, False)}
        assert len(updates) <= 2


def test_a_leader_remembers_a_bounded_number_of_bytes():
    leader = replica.Leader(replica.Replica(), 0)
    leader.take_office()
    for number in range(40):
        leader.execute(insert(number, bytes(1 << 20)))
    assert replica.RECENT_BYTES / 2 < sum(command.ByteSize() for command in leader._recent) <= replica.RECENT_BYTES


def test_a_command_can_be_withdrawn_until_its_batch_begins_and_closing_answers_the_rest():
    async def scenario():
        begun, proceed = asyncio.Queue(), asyncio.Queue()

        async def commit(commands):
            begun.put_nowait([command.serial for command in commands])
            if await proceed.get() == "fail":
                raise ValueError("no")
            return [StoreResult(serial=command.serial) for command in commands]

        async def submit(*serials):
            calls = [asyncio.create_task(batches.submit(StoreCommand(serial=serial))) for serial in serials]
            await asyncio.sleep(0)
            return calls

        batches = Batches(commit)
        first, second = await submit(1, 2)
        assert await begun.get() == [1, 2]
        third, fourth = await submit(3, 4)
        await event_loop.cancel(first, third)
        proceed.put_nowait("succeed")
        assert (await second).serial == 2 and await begun.get() == [4]
        [fifth] = await submit(5)
        proceed.put_nowait("fail")
        with pytest.raises(ValueError, match="no"):
            await fourth
        assert await begun.get() == [5]
        [sixth] = await submit(6)
        await batches.close()
        assert [await fifth, await sixth] == [None, None]

    asyncio.run(asyncio.wait_for(scenario(), 20))


@pytest.mark.slow
def test_a_leader_that_still_sends_updates_is_not_deposed(monkeypatch):
    with job_of(3) as (groups, servers), ThreadPoolExecutor(1) as pool:
        groups[0].store.set("first", 1)
        replicas, term = servers[0].store._replicas, servers[0].store._replica.promised
        lead = replicas.lead

        async def lead_slowly(command):
            await asyncio.sleep(2 * service.LEADER_PATIENCE_SECS * (command.key == "slow"))
            return await lead(command)

        monkeypatch.setattr(replicas, "lead", lead_slowly)
        slow = pool.submit(groups[2].store.set, "slow", 2)
        while not slow.done():
            groups[0].store.add("meanwhile")
        slow.result()
        assert [server.store._replica.promised for server in servers] == [term] * 3
