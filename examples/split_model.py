"""Each of two workers holds one layer of a network: python examples/split_model.py

Activations go from the first to the second, and their gradients come back, without passing through the client.
"""

import digits

import eagermesh as em

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"

images, targets, held_out_images, held_out_labels = digits.load()

with em.LocalCluster(2) as cluster, em.connect(cluster):
    homes = [FIRST, FIRST, SECOND, SECOND]
    variables = [em.Variable(weight, device=home) for weight, home in zip(digits.initial_weights(), homes, strict=True)]
    w1, b1, w2, b2 = variables

    @em.function
    def step(images, targets):
        with em.GradientTape() as tape:
            with em.device(FIRST):
                hidden = em.tanh(images @ w1 + b1)
            with em.device(SECOND):
                loss = digits.cross_entropy(hidden @ w2 + b2, targets)
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(digits.LEARNING_RATE * gradient)
        return loss

    batch = em.asarray(images, device=FIRST), em.asarray(targets, device=SECOND)
    for _ in range(digits.STEPS):
        loss = step(*batch)

    print(f"last loss: {loss:.4f}, on {loss.device}")
    weights = [variable.numpy() for variable in variables]
    print(f"held-out accuracy: {digits.accuracy(weights, held_out_images, held_out_labels):.1%}")
