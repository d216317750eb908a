"""An error names the first cause, once."""

import pytest

import eagermesh as em
from eagermesh.collectives.state.linker import Linker
from eagermesh.collectives.state.roster import Ending, Roster
from tests.support.groups import LARGE, thread_ranks
from tests.support.processes import run_tasks, wait_until


def test_a_shrink_after_a_death_in_a_subgroup_is_reported_as_that_death():
    with thread_ranks(3) as ranks:
        parts = ranks.each(lambda world: world.split(world.rank == 1))
        parts[0].state.monitor.report_silence(1, "it died")  # which the whole group has yet to hear
        with pytest.raises(em.PeerLostError):
            parts[0].barrier()
        parts[0].close()
        waiting = ranks.submit(ranks[1].barrier)
        ranks[0].shrink().close()  # these ranks have no server, and so hold no election
        assert isinstance(waiting.exception(), em.PeerLostError) and waiting.exception().ranks == (2,)


def test_a_death_outranks_a_peers_shrink_that_was_heard_of_first():
    roster = Roster(0, "abc")
    roster.endings[1] = Ending("AbortedError", "rank 1 called shrink()", finished=3, voluntary=True)
    assert isinstance(roster.refusal("barrier"), em.AbortedError)
    roster.vanished(2, "its process ended")
    for error in (roster.refusal("barrier"), roster.obstacle("barrier #4", 4, [1])):
        assert isinstance(error, em.PeerLostError) and error.ranks == (2,)


def test_a_relayed_error_names_one_failed_call(trio):
    trio[0].state.monitor.report_silence(2, "it fell silent")
    for rank in (0, 0, 1, 1):
        with pytest.raises(em.PeerLostError, match="it fell silent") as caught:
            trio[rank].barrier()
        assert str(caught.value).count("failed on rank") == 1 and f"failed on rank {rank}:" in str(caught.value)


def test_a_split_ends_when_a_member_gives_up_on_it(monkeypatch):
    def give_up(*arguments, **options):
        raise KeyboardInterrupt

    with thread_ranks(2) as pair:
        monkeypatch.setattr(pair[1].participant, "form_part", give_up)
        here, there = pair.errors(lambda world: world.split(0))
        assert isinstance(there, KeyboardInterrupt)
        assert isinstance(here, em.AbortedError) and "rank 1 was interrupted" in str(here)


def shrink_against_rejoin():
    world = em.init()
    with pytest.raises(em.AbortedError, match=r"called (shrink|rejoin)\(\) instead"):
        world.shrink() if world.rank else world.rejoin()
    world.sendrecv(0, 1 - world.rank, 1 - world.rank)  # a rank that came over in time would satisfy the other's call
    world = world.rejoin()
    assert world.all_reduce(1) == 2
    world.sendrecv(0, 1 - world.rank, 1 - world.rank)

    # Falling back from one call to the other is no conflict, though the ranks pass over at different moments.
    if world.rank == 0:
        with pytest.raises(em.DeadlineError):
            world.rejoin(timeout=0.1)
        world.send(0, 1)
    else:
        world.recv(0)
        wait_until(lambda: world.state.monitor.changing.get(0, {}).get("call") == "shrink")
        with pytest.raises(em.DeadlineError):
            world.rejoin(timeout=0.3)
    return world.shrink().all_reduce(1)


@pytest.mark.slow
def test_shrink_and_rejoin_do_not_wait_for_each_other():
    assert run_tasks(shrink_against_rejoin, 2) == [2, 2]


@pytest.mark.parametrize(("transport", "limits"), [("auto", None), ("tls", LARGE)])
def test_a_rank_that_gives_up_on_its_first_links_is_not_taken_for_dead(monkeypatch, transport, limits):
    dial = Linker.dial

    def give_up_after_one(linker, peer, *arguments):
        if (linker.roster.rank, peer) == (2, 1):
            raise em.AbortedError("it was told to stop")
        return dial(linker, peer, *arguments)

    with thread_ranks(3, transport, limits) as ranks:
        monkeypatch.setattr(Linker, "dial", give_up_after_one)
        first = ranks.submit(ranks[0].split, 0)
        others = [ranks.submit(ranks[1].split, 0, timeout=1), ranks.submit(ranks[2].split, 0)]
        errors = [call.exception() for call in (first, *others)]
    assert all(isinstance(error, em.AbortedError | em.DeadlineError) for error in errors), errors
