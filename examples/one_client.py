"""One client drives three workers, which hold the data and do the arithmetic: python examples/one_client.py"""

import digits
from rich.progress import track

import eagermesh as em

images, targets, held_out_images, held_out_labels = digits.load()
devices = [f"/job:worker/task:{index}" for index in range(3)]

with em.LocalCluster(3) as cluster, em.connect(cluster) as ctx:
    parallel = em.ParallelDevice(devices)
    shares = [[em.asarray(data[i::3], device=device) for data in (images, targets)] for i, device in enumerate(devices)]
    # The weights live on the first worker. The others mirror them, worker to worker, when they first use them.
    weights = [em.asarray(weight, device=devices[0]) for weight in digits.initial_weights()]

    @em.function
    def step(weights):
        gradients = []
        for device, share in zip(devices, shares, strict=True):
            # A gradient goes where its source is, so each worker differentiates with respect to its own copies.
            gradients.append(digits.gradients([weight.to_device(device) for weight in weights], *share))
        means = [parallel.all_reduce(parallel.pack(parts), "mean") for parts in zip(*gradients, strict=True)]
        return [w - digits.LEARNING_RATE * parallel.unpack(mean)[0] for w, mean in zip(weights, means, strict=True)]

    for _ in track(range(digits.STEPS), "one client"):
        used, weights = weights, step(weights)
        ctx.sync()  # calls only queue, so without this the bar would run ahead of the workers

    weights = [weight.numpy() for weight in weights]
    transports = {name for stats in ctx.stats().values() for name in stats["transports"].values()}
    print(f"held-out accuracy: {digits.accuracy(weights, held_out_images, held_out_labels):.1%}")
    print("weights mirrored on:", *used[0].mirrors)
    print("transport among 3 workers:", *sorted(transports))
