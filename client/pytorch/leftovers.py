"""Clears what PyTorch still remembers of groups that a recovery has destroyed."""

import gc
import sys

import torch
from torch.nn.parallel import DistributedDataParallel


def disarm_reducers() -> None:
    """A DDP wrapper whose step broke off still expects gradients, and would fail the next wrapper's backward pass.

    Its hooks stay on the parameters until it is collected, which the program cannot count on. PyTorch keeps no list
    of wrappers. One that is used again arms itself, and then raises since its group has gone.
    """
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel) and (reducer := vars(each).get("reducer")):
            reducer._reset_state()


def clear_caches() -> None:
    """On the thread that trains, since some are that thread's own.

    DTensor caches by a mesh's layout, and would give results an old mesh with the old groups and coordinates. Compiled
    code has the old rank and size as constants, with no guard.
    """
    if tensor := sys.modules.get("torch.distributed.tensor"):
        tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        tensor._redistribute._gen_transform_infos.cache_clear()
        tensor._redistribute.clear_redistribute_planner_cache()
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()
