"""Every task runs this script on its own share of the data: eagermesh run -n 4 examples/data_parallel.py"""

import digits
from rich.progress import track

import eagermesh as em

images, targets, held_out_images, held_out_labels = digits.load()

with em.init() as world:
    share = [em.asarray(data[world.rank :: world.size]) for data in (images, targets)]
    weights = [em.asarray(weight) for weight in digits.initial_weights()]
    for _ in track(range(digits.STEPS), "data-parallel", disable=world.rank != 0):
        for weight, gradient in zip(weights, digits.gradients(weights, *share), strict=True):
            weight -= digits.LEARNING_RATE * world.all_reduce(gradient, "mean")

    weights = [weight.numpy() for weight in weights]
    if world.rank == 0:
        print(f"held-out accuracy: {digits.accuracy(weights, held_out_images, held_out_labels):.1%}")
        print(f"transport among {world.size} tasks:", *sorted(set(world.transports.values())))
