"""Every task runs this script on its own share of the data: eagermesh run -n 4 examples/data_parallel.py"""

import digits
import numpy as np
from rich.progress import track

import eagermesh as em

images, targets, held_out_images, held_out_labels = digits.load()
weights = digits.initial_weights()

with em.init() as world:
    share = slice(world.rank, None, world.size)
    for _ in track(range(digits.STEPS), "data-parallel", disable=world.rank != 0):
        gradients = digits.gradients(np, weights, images[share], targets[share])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= digits.LEARNING_RATE * world.all_reduce(gradient, "mean")

    if world.rank == 0:
        print(f"held-out accuracy: {digits.accuracy(weights, held_out_images, held_out_labels):.1%}")
        print(f"transport among {world.size} tasks:", *sorted(set(world.transports.values())))
