"""A rank that makes each call on this backend and on Gloo, and prints which gave the same tensors."""

import contextlib
import itertools
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import eagermesh.torch  # noqa: F401
from tests.client.pytorch.comparing import assert_same

dist.init_process_group("eagermesh")
rank, size = dist.get_rank(), dist.get_world_size()
ranks = range(size)
LENGTHS = (1, 6, 50_000)


def values(*shape, dtype=torch.float32, salt=0):
    generator = torch.Generator().manual_seed(100 * salt + rank)
    return torch.randint(0, 2 if dtype == torch.bool else 6, shape, generator=generator).to(dtype)


def ours(group, tensor):
    """Gloo needs contiguous tensors to give the answer, and this backend must give it without."""
    return tensor if group else torch.stack([tensor, tensor], -1)[..., 0]


def forms():
    """A length, and a function that lays a tensor out."""
    return itertools.product(LENGTHS, [lambda group, tensor: tensor, ours])


def reductions(group):
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    floats, integers = [torch.float16, torch.bfloat16, torch.float32, torch.float64], [torch.uint8, torch.int64]
    cases = [*itertools.product(floats + integers, arithmetic), *itertools.product(integers, bitwise)]
    cases += [(torch.bool, op) for op in (ReduceOp.MAX, ReduceOp.MIN, ReduceOp.BXOR)]
    for dtype, op in [*cases, (torch.complex64, ReduceOp.SUM), (torch.float32, ReduceOp.AVG)]:
        everywhere, at_root = values(2, 5, dtype=dtype), values(7, dtype=dtype)
        dist.all_reduce(everywhere, op, group)
        yield everywhere
        if op != ReduceOp.AVG and not dtype.is_complex:
            dist.reduce(at_root, 1, op, group)
            yield at_root if rank == 1 else None


def layouts(group):
    tensors = [values(), values(0, 3), ours(group, values(4, 3)), values(9)[2:], values(3, 4).requires_grad_()]
    for tensor in [*tensors, values(1 << 20), values(2, 3, 4, 5).to(memory_format=torch.channels_last)]:
        dist.all_reduce(tensor, group=group)
        yield tensor.detach().clone()
        tensor.detach().add_(rank)
        dist.broadcast(tensor, size - 1, group)
        yield tensor.detach()


def gathers(group):
    for (length, lay), dtype in itertools.product(forms(), [torch.bfloat16, torch.int64]):
        own = lay(group, values(length, 2, dtype=dtype))
        each, at_root = ([lay(group, torch.zeros_like(own)) for _ in ranks] for _ in range(2))
        joined = lay(group, torch.zeros(size * length, 2, dtype=dtype))
        dist.all_gather(each, own, group)
        dist.gather(own, at_root if rank == 1 else None, 1, group)
        dist.all_gather_single(joined, own, group)
        yield each, at_root, joined
    joined = values(size * 4)
    dist.all_gather_into_tensor(joined, joined[rank * 4 :][:4], group)
    yield joined


def scatters(group):
    for length, lay in forms():
        scattered, from_list, from_one = (lay(group, torch.zeros(length)) for _ in range(3))
        parts = [lay(group, values(length, salt=each)) for each in ranks]
        dist.scatter(scattered, parts if rank == 1 else None, 1, group)
        dist.reduce_scatter_tensor(from_one, lay(group, values(size * length)), ReduceOp.MAX, group)
        dist.reduce_scatter(from_list, parts, group=group)
        yield scattered, from_list, from_one
    bits = torch.zeros(3, dtype=torch.int32)
    dist.reduce_scatter_single(bits, values(size * 3, dtype=torch.int32), ReduceOp.BXOR, group)
    yield bits


def exchanges(group):
    for length, lay in forms():
        even = lay(group, torch.zeros(size * length, 2))
        dist.all_to_all_single(even, lay(group, values(size * length, 2)), group=group)
        sent, received = [length * (2 * rank + to) for to in ranks], [length * (2 * by + rank) for by in ranks]
        uneven = lay(group, torch.zeros(sum(received)))
        dist.all_to_all_single(uneven, lay(group, values(sum(sent))), received, sent, group)
        each = [lay(group, torch.zeros(length)) for _ in ranks]
        dist.all_to_all(each, [lay(group, values(length, salt=to)) for to in ranks], group)
        yield even, uneven, each


def coalesced(group):
    for op in ReduceOp.SUM, ReduceOp.BOR:
        tensors = [values(3, dtype=torch.int32), values(2, 2, dtype=torch.int32, salt=1)]
        dist.all_reduce_coalesced(tensors, op, group)
        yield tensors
    outputs = [[torch.zeros(3), torch.zeros(2, 2)] for _ in ranks]
    dist.all_gather_coalesced(outputs, [values(3), values(2, 2, salt=1)], group)
    yield outputs


def functional(group):
    from torch.distributed import _functional_collectives as calls

    group = group or dist.group.WORLD
    yield calls.all_reduce(values(4), "sum", group) + 0
    yield calls.all_gather_tensor(values(4), 0, group) + 0
    yield calls.reduce_scatter_tensor(values(2 * size), "sum", 0, group) + 0
    yield calls.broadcast(values(4), 1, group) + 0, calls.all_to_all_single(values(size), None, None, group) + 0
    yield [each + 0 for each in calls.all_reduce_coalesced([values(2), values(3)], "max", group)]
    ops, name, peers = torch.ops._c10d_functional, group.group_name, [(rank + 1) % size, (rank - 1) % size]
    yield ops.wait_tensor(ops.all_gather_into_tensor_out(values(4), size, name, out=torch.empty(4 * size)))
    yield ops.wait_tensor(ops.reduce_scatter_tensor_out(values(2 * size), "sum", size, name, out=torch.empty(2)))
    yield ops.wait_tensor(ops.all_reduce_(values(4), "sum", name)), ops.wait_tensor(ops.broadcast_(values(4), 1, name))
    batched = ops.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], [values(4), torch.empty(4)], name)
    yield [ops.wait_tensor(each) for each in batched]
    with calls.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := values(50_000), group=group, async_op=True)
        yield ops.wait_tensor(tensor).clone()


def overloads(group):
    group, limit = group or dist.group.WORLD, timedelta(seconds=60)

    def each():
        return [values(2, salt=to) for to in ranks]

    calls = [
        lambda x, y: group.allreduce([x]),
        lambda x, y: group.allreduce([x], ReduceOp.MAX, limit),
        lambda x, y: group.allreduce(tensor=x, op=ReduceOp.MIN),
        lambda x, y: group.allreduce(y),
        lambda x, y: group.allreduce_coalesced(tensors=(x, y[0])),
        lambda x, y: group.broadcast([x]),
        lambda x, y: group.broadcast(y),
        lambda x, y: group.broadcast(x, root=1, timeout=limit),
        lambda x, y: group.allgather([y], [x]),
        lambda x, y: group.allgather(y, x),
        lambda x, y: group.allgather_coalesced([[part] for part in y], [x]),
        lambda x, y: group.gather(y if rank == 1 else [], x, 1),
        lambda x, y: group.scatter(x, y if rank == 2 else [], 2, limit),
        lambda x, y: group.reduce_scatter(x, y, ReduceOp.MAX),
        lambda x, y: group._reduce_scatter_base(x, torch.cat(y)),
        lambda x, y: group.reduce_scatter_tensor_coalesced([x], [torch.cat(y)]),
        lambda x, y: group.alltoall(y, each()),
        lambda x, y: group.alltoall(input_tensors=each(), output_tensors=y, opts=dist.AllToAllOptions()),
        lambda x, y: group.barrier(),
        lambda x, y: group.barrier(timeout=limit),
    ]
    for number, call in enumerate(calls):
        x, y = values(2), each()
        # Gloo's short forms wrap even an empty list, which it then refuses on ranks other than the root.
        if group is gloo and number in (11, 12):
            dist.gather(x, y if rank == 1 else None, 1, group) if number == 11 else None
            dist.scatter(x, y if rank == 2 else None, 2, group) if number == 12 else None
        else:
            assert call(x, y).wait()
        yield x, y
    for call in (
        lambda out: group._allgather_base(out, values(2)),
        lambda out: group.allgather_into_tensor_coalesced([out], [values(2)]),
        lambda out: group.alltoall_base(out, values(2 * size), [], []),
        lambda out: group.all_to_all_single(out, values(2 * size), [2] * size, [2] * size, limit),
    ):
        call(out := torch.zeros(2 * size)).wait()
        yield out
    group.reduce(x := values(2), 0, ReduceOp.MAX).wait()
    group.monitored_barrier(limit)
    before = group._get_sequence_number_for_group()
    with dist._coalescing_manager(group):
        dist.all_reduce(first := values(2), group=group)
        dist.all_reduce(second := values(3), group=group)
    yield None if rank else x, first, second, group._get_sequence_number_for_group() - before
    group.get_group_store().set(f"from {rank}", str(rank))
    yield group.get_group_store().get(f"from {(rank + 1) % size}").decode(), torch.device("cpu") in group._device_types
    group._get_backend(torch.device("cpu")).allreduce([x := values(2)]).wait()
    yield x


def shapes(group):
    dist.all_reduce(summed := values(1) if rank else values(), group=group)
    dist.all_reduce(later := values(1) if rank else values(), group=group, async_op=True).wait()
    dist.broadcast(shared := values(1) if rank else values(), 0, group)
    dist.reduce(at_root := ours(group, values(2, 3)), 0, group=group)
    yield summed, later, shared, None if rank else at_root


def dispatched(group):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.extend([str(op)] * (op.namespace == "c10d"))
            return op(*args, **kwargs or {})

    seen = []
    for calls in gathers, scatters, exchanges, coalesced, sparse, messages:
        with Noting():
            results = list(calls(group))
        yield results
    yield sorted(set(seen))
    dist.all_reduce(torch.empty(2, device="meta"), group=group)
    with FakeTensorMode():
        dist.all_reduce(torch.empty(2), group=group, async_op=True).wait()


def unsorted(group):
    backwards = dist.new_group(ranks[::-1], backend=dist.get_backend(group), sort_ranks=False)
    dist.all_gather(each := [torch.zeros(2) for _ in ranks], values(2), backwards)
    yield each


def sparse(group):
    tensor = (values(5, 3) * (values(5, 1, salt=1) > 2)).to_sparse(1)
    dist.all_reduce(tensor, group=group)
    yield tensor.to_dense()


def objects(group):
    own = {"rank": rank, "tensor": values(3 + rank)}
    everyone, at_root, shared, scattered, received = [None] * size, [None] * size, [own, rank], [None], [None]
    dist.all_gather_object(everyone, own, group)
    dist.gather_object(own, at_root if rank == 0 else None, 0, group)
    dist.broadcast_object_list(shared, 1, group)
    dist.scatter_object_list(scattered, [list(range(to + 1)) for to in ranks], 0, group)
    if rank == 0:
        dist.send_object_list([own], 1, group)
    elif rank == 1:
        dist.recv_object_list(received, 0, group)
    yield everyone, at_root, shared, scattered, received


def messages(group):
    after, before = (rank + 1) % size, (rank - 1) % size
    for length, lay in forms():
        first, second, batched, anyones = (lay(group, torch.zeros(length, 2)) for _ in range(4))
        works = [dist.isend(lay(group, values(2 * length, salt=tag)), after, group, tag) for tag in (1, 2, 3)]
        works.append(dist.irecv(second, before, group, 2))
        dist.recv(first, before, group, 1)
        source = dist.recv(anyones, None, group, 3)
        sending = dist.P2POp(dist.isend, values(length, 2), after, group)
        works += dist.batch_isend_irecv([dist.P2POp(dist.irecv, batched, before, group), sending])
        for work in works:
            work.wait()
        yield first, second, batched, anyones, source


def ddp(group):
    def train(hook=None, state=group, join=None, **options):
        torch.manual_seed(rank)
        layers = [torch.nn.Embedding(6, 16, sparse=options.pop("sparse", False)), torch.nn.BatchNorm1d(16)]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        if options.get("find_unused_parameters"):
            model.unused = torch.nn.Parameter(torch.ones(2))
        model = DistributedDataParallel(model, process_group=group, **options)
        if hook:
            model.register_comm_hook(state, hook)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
        with model.join(**join) if join else contextlib.nullcontext():
            for step in range(2 + rank if join else 4):
                optimizer.zero_grad()
                loss = (model(values(8, dtype=torch.int64, salt=step)) - values(8, 1, salt=9)).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        return losses, [parameter.detach() for parameter in model.parameters()]

    yield train(bucket_cap_mb=0.0005)
    yield train(join={"divide_by_initial_world_size": True}, find_unused_parameters=True)
    yield train(join={"divide_by_initial_world_size": False})
    yield train(gradient_as_bucket_view=True, static_graph=True)
    yield train(sparse=True)
    yield train(default_hooks.allreduce_hook)
    yield train(powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2))


warnings.simplefilter("ignore", FutureWarning)
gloo = dist.new_group(backend="gloo")
for calls in (
    *(reductions, layouts, gathers, scatters, exchanges, coalesced, functional, sparse, objects, messages),
    *(overloads, shapes, dispatched, unsorted, ddp),
):
    results = list(calls(None))
    assert results
    assert_same(results, list(calls(gloo)), 1e-5 if calls in (ddp, reductions) else 0)
    print("passed", calls.__name__, flush=True)
dist.barrier()
dist.destroy_process_group()
