"""Three client processes train shared variables, and none waits for another: python examples/parameter_server.py"""

import multiprocessing
import os
import secrets
from concurrent.futures import ProcessPoolExecutor

import digits

import eagermesh as em

CLIENTS = 3
PS = "/job:ps/task:0"


def shared_state():
    """The first client to ask creates each variable, and the others attach to it."""
    weights = [em.Variable(w, device=PS, shared_name=f"weight {i}") for i, w in enumerate(digits.initial_weights())]
    return weights, em.Variable(0, device=PS, shared_name="steps")


def train(cluster, token, index):
    images, targets, _, _ = digits.load()
    with em.connect(cluster, token=token):
        weights, steps = shared_state()
        share = [em.asarray(data[index::CLIENTS]) for data in (images, targets)]

        @em.function
        def step():
            with em.device(share[0].device):  # the arithmetic is the client's own
                changes = [digits.LEARNING_RATE / CLIENTS * g for g in digits.gradients(weights, *share)]
            for weight, change in zip(weights, changes, strict=True):
                weight.assign_sub(change)  # atomic, though others may have moved the weight since it was read
            steps.assign_add(1)

        for _ in range(digits.STEPS):
            step()


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the clients, which share this machine's cores
    token = secrets.token_urlsafe()
    with em.Server(em.ServerDef({"ps": ["127.0.0.1:0"]}, "ps", 0), token=token) as server:
        cluster = {"ps": [server.address]}
        with ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as clients:
            for client in [clients.submit(train, cluster, token, index) for index in range(CLIENTS)]:
                client.result()

        with em.connect(cluster, token=token):
            weights, steps = shared_state()
            _, _, images, labels = digits.load()
            print(f"{int(steps)} steps by {CLIENTS} clients")
            print(f"held-out accuracy: {digits.accuracy(weights, images, labels):.1%}")
