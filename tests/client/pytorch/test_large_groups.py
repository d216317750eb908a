"""In a large group, PyTorch's calls that take lists use a rank's partners alone."""

import pytest

import eagermesh as em
from eagermesh.collectives.algorithms.cube import partners_of
from eagermesh.collectives.calls import session
from eagermesh.native.codes import Action
from tests.support.groups import TINY_AND_LARGE, thread_ranks

pytestmark = pytest.mark.interop

SIZE, ROOT = 6, 4


@pytest.mark.parametrize("lengths", [[1] * SIZE, [300] * SIZE, [0, 200, 3, 50, 7, 90]])
def test_lists_are_gathered_and_scattered_among_partners(lengths, monkeypatch):
    import torch

    from eagermesh.client.pytorch import moving

    def prepare(topology, rank, signature, method, **options):
        steps = method.algorithm(topology, rank, *method.arguments).streamed.steps
        assert {step.peer for step in steps if step.action is Action.SEND} <= set(partners_of(SIZE, rank))
        return prepare_unchecked(topology, rank, signature, method, **options)

    def check(world):
        def call(kind, variant, given, output):
            world.participant.channel.call(kind, variant, given, output, None, None)

        own, everywhere, at_root = parts[world.rank], *([torch.zeros_like(it) for it in parts] for _ in range(2))
        call(moving.all_gather, None, [own], [everywhere])
        call(moving.gather, ROOT, own, at_root if world.rank == ROOT else [])
        call(moving.scatter, ROOT, parts if world.rank == ROOT else [], dealt := torch.zeros_like(own))
        assert all(map(torch.equal, everywhere, parts)) and torch.equal(dealt, own)
        assert world.rank != ROOT or all(map(torch.equal, at_root, parts))
        with pytest.raises(em.MismatchError, match="rank 2 sends"):
            call(moving.all_gather, None, [torch.zeros(len(own) + (world.rank == 2))], [everywhere])

    parts = [torch.arange(1.0, length + 1) + 1000 * rank for rank, length in enumerate(lengths)]
    prepare_unchecked = session._prepare
    monkeypatch.setattr(session, "_prepare", prepare)
    with thread_ranks(SIZE, "tcp", TINY_AND_LARGE) as ranks:
        ranks.each(check)
