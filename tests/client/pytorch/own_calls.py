"""A group's own calls and checkpoints on PyTorch's values. Every rank of a job of 2 runs this."""

import sys
import tempfile

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import eagermesh as em

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]

world = em.init()
RANK, PEER = world.rank, 1 - world.rank


def own(rank=RANK, dtype=torch.bfloat16):
    return (torch.arange(6).reshape(2, 3) + 10 * rank).to(dtype)


def same(got, expected):
    assert type(got) is torch.Tensor and not got.requires_grad
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Model(nn.Module):
    _version = 7

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.scale = nn.Parameter(torch.randn(3, dtype=torch.bfloat16))

    def forward(self, x):
        return self.last(self.norm(self.first(x))) * self.scale

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 7
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def trained(seed, steps):
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.1 / (1 + seed))
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).reshape(4, 3).sin()).square().sum().backward()
    optimizer.step()


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def check_loads(state):
    """A model that loads the state must train on as rank 0's does."""
    (model, optimizer), original = trained(5, 0), trained(0, 2)
    assert list(state["model"]) == list(original[0].state_dict())
    assert state["optimizer"]["param_groups"] == original[1].state_dict()["param_groups"]
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step(model, optimizer)
    step(*original)
    torch.testing.assert_close(model.state_dict(), original[0].state_dict(), rtol=0, atol=0)


def collectives():
    for dtype in DTYPES:
        both = [own(rank, dtype) for rank in range(2)]
        x, total = both[RANK], both[0] + both[1]
        same(world.all_reduce(x.T, "any" if dtype is torch.bool else "sum"), total.T)
        same(world.broadcast(None if RANK else x), both[0])
        same(world.all_gather(x), torch.cat(both))
        same(world.scatter(None if RANK else both), x)
        same(world.all_to_all([x[0], x[1]])[PEER], both[PEER][RANK])
        same(world.all_gather_object(x)[PEER], both[PEER])
    same(world.reduce_scatter(own()), (own(0) + own(1))[RANK : RANK + 1])
    same(world.scan(own()), own(0) + RANK * own(1))
    same(world.all_reduce(own()[1, 1]), torch.tensor(18.0).bfloat16())
    same(world.all_reduce(own()[:0]), own()[:0])
    same(world.all_reduce(own(), "maxloc")[1], torch.ones(2, 3, dtype=torch.int64))
    same(world.background.all_reduce(nn.Parameter(own()), "mean", name="mean").result(), own(0) + 5)


def messages():
    same(world.sendrecv(nn.Parameter(own()), PEER, PEER), own(PEER))
    out = nn.Parameter(own())
    receiving = world.background.recv(PEER, out=out)
    world.send(own(), PEER)
    assert receiving.result() is out
    same(out.detach(), own(PEER))
    world.store.set(f"tensor/{RANK}", own())
    same(world.store.get(f"tensor/{PEER}"), own(PEER))


def in_place():
    parameters = [nn.Parameter(own()), nn.Parameter(own(dtype=torch.float32))]
    tied = [*parameters, parameters[0].detach(), own().T]
    assert world.all_reduce(tied, out=tied) is tied
    same(tied[2], own(0) + own(1))
    same(tied[3], (own(0) + own(1)).T)
    world.all_reduce(parameters, out=parameters)
    same(parameters[1].detach(), 2 * (own(0) + own(1)).float())
    parameters[1].untyped_storage().resize_(0)  # as FSDP does

    pending = torch.zeros(2, dtype=torch.complex64, requires_grad=True).conj()
    world.all_reduce(torch.tensor([1j, 2]), out=pending)
    assert pending.tolist() == [2j, 4]

    loss = parameters[0].square().sum()
    world.broadcast(None if RANK else own(), out=parameters[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def state_dicts():
    state = state_of(*trained(RANK, 2))
    check_loads(world.broadcast(state))
    check_loads(world.broadcast(None if RANK else state))
    check_loads(world.background.broadcast(None if RANK else state).result())
    check_loads(world.broadcast_object(state))
    check_loads(world.all_gather_object(state)[0])
    check_loads(world.scatter(None if RANK else [state, state]))
    if RANK:
        check_loads(world.recv(0))
    else:
        world.send(state, 1)
    model = trained(RANK, 2)[0]
    world.broadcast(model.state_dict(), out=model.state_dict())
    check_loads({"model": model.state_dict(), "optimizer": world.broadcast(state["optimizer"])})
    model.load_state_dict(world.all_reduce(model.state_dict(), "max"))


def checkpoints():
    model, optimizer = trained(0, 2)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = world.broadcast_object(own_folder)
        mine = {
            "random": torch.get_rng_state(),
            "parameter": nn.Parameter(own().T),
            "view": own(dtype=torch.cfloat).conj(),
        }
        em.checkpoint.save(folder, state_of(model, optimizer), step=1, group=world, per_rank=mine)
        saved = em.checkpoint.restore(folder, group=world)
        check_loads(saved.tree)
        assert saved.tree["model"]["first.weight"] is saved.tree["model"]["last.weight"]
        for name, value in mine.items():
            same(saved.per_rank[name], value.detach())
        with pytest.raises(em.MismatchError, match=r"differs between ranks in 'first\.bias'"):
            em.checkpoint.save(folder, trained(RANK, 0)[0].state_dict(), step=2, group=world)
        with pytest.raises(em.InvalidArgumentError, match=r"cannot save 'w': .*sparse"):
            em.checkpoint.save(folder, {"w": own().to_sparse()}, step=2, group=world)


def refusals():
    freed = own()
    freed.untyped_storage().resize_(0)
    wrapper = TwoTensor(own(), own())
    for x, reason in [
        (own().to_sparse(), "expected a dense tensor"),
        (own().to("meta"), "on meta"),
        (own().to(torch.float8_e5m2), "float8_e5m2 is not supported"),
        (freed, "no memory of its own"),
        (wrapper, "no memory of its own"),
    ]:
        with pytest.raises(em.InvalidArgumentError, match=reason):
            world.all_reduce(x)
        with pytest.raises(em.InvalidArgumentError, match=reason):
            world.send([x], PEER)


for check in sys.argv[1:]:
    globals()[check]()
    print("passed", check, flush=True)
world.close()
