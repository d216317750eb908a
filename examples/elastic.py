"""Training that survives a killed task: eagermesh run -n 3 --on-failure restart examples/elastic.py

One task kills itself halfway. The weights end with the same bits as if it had not.
"""

import argparse
import os
import signal

import digits
import numpy as np

import eagermesh as em

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--victim", type=int, default=0, help="the rank that is killed, or -1 for none")
victim = parser.parse_args().victim


def catch_up(world, step, weights):
    """Everyone takes the state of the rank that got furthest.

    A newcomer has no state. Survivors may be a step apart, since an all-reduce can finish on some and fail on others.
    """
    steps = world.all_gather(-1 if world.rank in world.joined else step)
    source = int(np.argmax(steps))
    if world.generation and world.rank == source:
        print(f"ranks {list(world.joined)} joined, and the steps were {steps.tolist()}; going on from step {step}")
    return world.broadcast((step, weights), root=source)


def updated(world, weights, share):
    """One all-reduce for all gradients, so that a step happens whole or not at all."""
    gradients = digits.gradients([em.asarray(weight) for weight in weights], *share)
    means = world.all_reduce([gradient.numpy() for gradient in gradients], "mean")
    return [weight - digits.LEARNING_RATE * mean for weight, mean in zip(weights, means, strict=True)]


images, targets, held_out_images, held_out_labels = digits.load()
world = em.init()  # in a restarted task, this meets the survivors' rejoin()
share = [em.asarray(data[world.rank :: world.size]) for data in (images, targets)]
step, weights = 0, digits.initial_weights()

while True:
    try:
        step, weights = catch_up(world, step, weights)
        while step < digits.STEPS:
            if (world.rank, world.generation, step) == (victim, 0, digits.STEPS // 2):
                os.kill(os.getpid(), signal.SIGKILL)
            step, weights = step + 1, updated(world, weights, share)
        world.barrier()  # nobody leaves while another may still need the last step from it
        break
    except em.PeerLostError as error:
        print(f"lost ranks {list(error.ranks)} at step {step}")
        world = world.rejoin()

if world.rank == 0:
    print(f"held-out accuracy: {digits.accuracy(weights, held_out_images, held_out_labels):.1%}")
world.close()
