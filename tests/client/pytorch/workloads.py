"""One of four ranks that run PyTorch's parallel libraries on Gloo, then on this backend, and print which agree."""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    DDPCommHookType,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    register_ddp_comm_hook,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import eagermesh.torch  # noqa: F401
from tests.client.pytorch.comparing import assert_same

FOLDER = Path(sys.argv[1])
compiled = partial(torch.compile, backend="aot_eager")


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def batch(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def weights(model):
    return [(each.full_tensor() if isinstance(each, DTensor) else each).detach() for each in model.parameters()]


def train(model, optimizer=None, seed=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        x = batch(10 * step + (dist.get_rank() if seed is None else seed))
        (model(x) - x).square().mean().backward()
        optimizer.step()
    return weights(model)


def split_by_tensor(mesh):
    return parallelize_module(net(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def sharded(mesh, seed=0):
    model = net(seed)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def hooks(line, grid):
    def trained(register):
        register(model := DistributedDataParallel(net(), bucket_cap_mb=0.0005))
        return train(model)

    for kind in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        yield trained(lambda model, kind=kind: model._register_builtin_comm_hook(kind))
    for kind in "ALLREDUCE", "FP16_COMPRESS", "NOOP":
        yield trained(partial(register_ddp_comm_hook, DDPCommHookType[kind], state=dist.group.WORLD))
    local = post_localSGD_hook.PostLocalSGDState(None, grid["inner"].get_group(), start_localSGD_iter=2)
    power = partial(powerSGD_hook.PowerSGDState, None, start_powerSGD_iter=2, min_compression_rate=0.5)
    for state, hook in (
        (None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
        (local, post_localSGD_hook.post_localSGD_hook),
        (power(), powerSGD_hook.powerSGD_hook),
    ):
        model = DistributedDataParallel(net())  # one bucket, since Gloo pairs the calls of callbacks by luck
        model.register_comm_hook(state, hook)
        yield train(model)


def zero(line, grid):
    model = DistributedDataParallel(net())
    yield train(model, optimizer := ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))
    optimizer.consolidate_state_dict()


def dtensors(line, grid):
    whole = torch.arange(35.0).reshape(7, 5)
    rows = distribute_tensor(whole, line, [Shard(0)])
    yield rows.redistribute(line, [Shard(1)]).to_local(), rows.sum().full_tensor(), (rows.T @ rows).full_tensor()
    tiles = distribute_tensor(whole, grid, [Shard(0), Shard(1)])
    yield tiles.redistribute(grid, [Replicate(), Shard(0)]).to_local(), tiles.full_tensor()
    yield DTensor.from_local(whole * dist.get_rank(), line, [Partial()]).redistribute(line, [Shard(0)]).to_local()
    yield DTensor.from_local(batch(dist.get_rank()), grid._flatten("all"), [Shard(0)]).full_tensor()


def fsdp2(line, grid):
    yield train(model := sharded(line)), nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()
    yield train(sharded(grid))
    yield train(fully_shard(split_by_tensor(grid["inner"]), mesh=grid["outer"]), seed=grid["outer"].get_local_rank())


def tensor_parallel(line, grid):
    yield train(model := split_by_tensor(line), seed=0)
    rank = dist.get_rank()
    for call in (
        dist.all_reduce,
        partial(dist.broadcast, src=1),
        lambda y: dist.all_gather(each := [torch.empty(4, 8) for _ in range(4)], y) or y.copy_(sum(each)),
        lambda y: dist.recv(y, rank - 1) if rank % 2 else dist.send(y, rank + 1),
        lambda y: dist.all_reduce(y, dist.ReduceOp.MAX, async_op=True).get_future().wait(),
    ):
        with torch.no_grad():
            y = model(batch(rank))
            assert type(y).__name__ == "AsyncCollectiveTensor"
            call(y)
            yield y + 0


def pipelines(line, grid):
    index, group = grid["outer"].get_local_rank(), grid["outer"].get_group()
    for kind in ScheduleGPipe, Schedule1F1B:
        model, losses = split_by_tensor(grid["inner"]), []
        schedule = kind(PipelineStage(model, index, 2, torch.device("cpu"), group=group), 2, loss_fn=nn.MSELoss())
        schedule.step(target=batch(1), losses=losses) if index else schedule.step(batch(0))
        yield [loss.detach() + 0 for loss in losses], [each.grad.full_tensor() for each in model.parameters()]


def checkpoints(line, grid):
    folder, saved = FOLDER / dist.get_backend(), sharded(line)
    dcp.save(saved.state_dict(), checkpoint_id=folder / "blocking")
    dcp.async_save(saved.state_dict(), checkpoint_id=folder / "async").result()
    for name in "blocking", "async":
        model = sharded(grid, seed=1)
        dcp.load(model.state_dict(), checkpoint_id=folder / name)
        assert_same(weights(model), weights(net()), 0)
        yield weights(model)
    whole = get_model_state_dict(saved, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    assert bool(whole) == (dist.get_rank() == 0)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model := sharded(line, seed=2), whole, options=options)
    assert_same(weights(model), weights(net()), 0)


def compiling(line, grid):
    def collective(x):
        dist.all_reduce(y := x + 1)
        dist.all_gather_single(joined := torch.empty(16, 8), y)
        return joined * 2

    def waiting(x):
        work = dist.all_reduce(y := x + 1, async_op=True)
        z = x * 2
        work.wait()
        return y + z

    torch.compiler.reset()
    yield train(compiled(DistributedDataParallel(net())))
    yield train(compiled(sharded(line)))
    yield train(compiled(split_by_tensor(line)), seed=0)
    yield compiled(collective, fullgraph=True)(batch(dist.get_rank())), compiled(waiting)(batch(dist.get_rank()))


def counting(line, grid):
    model = DistributedDataParallel(net())
    with CommDebugMode() as mode:
        dist.all_reduce(x := batch(dist.get_rank()), dist.ReduceOp.MAX)
        dist.reduce(at_root := batch(dist.get_rank()), 1, async_op=True).wait()
        model(batch(dist.get_rank())).sum().backward()
        whole = distribute_tensor(x, line, [Shard(0)]).full_tensor()
    assert mode.get_total_counts() >= 5
    yield sorted((str(op), count) for op, count in mode.get_comm_counts().items())
    yield x, whole, at_root if dist.get_rank() == 1 else None, [each.grad for each in model.parameters()]


def run_all(backend):
    dist.init_process_group(backend)
    line = dist.init_device_mesh("cpu", (4,), mesh_dim_names=(backend,))  # PyTorch caches by meshes that look alike
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert dist.get_backend(grid["inner"].get_group()) == backend
    for workload in hooks, zero, dtensors, fsdp2, tensor_parallel, pipelines, checkpoints, compiling, counting:
        yield workload, list(workload(line, grid))
    dist.barrier()
    dist.destroy_process_group()


warnings.simplefilter("ignore")
on_gloo = dict(run_all("gloo"))
for workload, results in run_all("eagermesh"):
    assert results
    assert_same(results, on_gloo[workload], 1e-3 if workload is hooks else 1e-5)  # some hooks sum in float16
    print("passed", workload.__name__, flush=True)
