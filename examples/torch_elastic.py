"""DDP training that outlives a rank: eagermesh run -n 3 --on-failure continue examples/torch_elastic.py

One rank kills itself halfway. The others share its part of each batch, and repeat at most the step that it broke.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import eagermesh.torch

STEPS, BATCH = 40, 60  # up to six ranks can share a batch equally

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--victim", type=int, default=0, help="the rank that is killed, or -1 for none")
parser.add_argument("--during", choices=["forward", "backward", "update"], default="backward")
options = parser.parse_args()


def maybe_die(phase):
    if is_victim and (phase, step) == (options.during, STEPS // 2):
        os.kill(os.getpid(), signal.SIGKILL)


def share_of_batch():
    x = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    x = x[dist.get_rank() :: dist.get_world_size()]
    return x, x.sin().sum(1, keepdim=True)


def catch_up():
    """Everyone takes the state of the rank that got furthest, since a step can finish on some and fail on others."""
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    state = [model.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, src=steps.index(max(steps)))
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return max(steps)


dist.init_process_group("eagermesh")
is_victim = dist.get_rank() == options.victim
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
model[0].weight.register_hook(lambda _: maybe_die("backward"))  # when later layers' gradients are on their way
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
step, finished_at, has_recovered = 0, time.monotonic(), False

while True:
    try:
        step = catch_up()
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.1)  # a wrapper belongs to one group
        while step < STEPS:
            x, y = share_of_batch()
            optimizer.zero_grad()
            maybe_die("forward")
            loss = nn.functional.mse_loss(wrapped(x), y)
            loss.backward()
            maybe_die("update")
            optimizer.step()
            if has_recovered:
                print(f"finished step {step}, {time.monotonic() - finished_at:.2f} s after the one before")
            step, finished_at, has_recovered = step + 1, time.monotonic(), False
        dist.barrier()  # nobody leaves while another may still need the last step from it
        break
    except RuntimeError:
        size = dist.get_world_size()
        if eagermesh.torch.shrink().size() == size:
            raise  # nobody was lost, so it would only happen again
        print(f"step {step} broke off; going on as rank {dist.get_rank()} of {dist.get_world_size()}")
        has_recovered = True

print(f"the weights sum to {sum(weight.double().sum().item() for weight in model.parameters())!r}")
dist.destroy_process_group()
