"""The data and the two-layer network that the examples train.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" from the UCI Machine Learning
Repository: https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
`load_digits().DESCR` credits its creators.
"""

import numpy as np
from sklearn.datasets import load_digits

import eagermesh as em

STEPS = 200
LEARNING_RATE = 0.5
TRAINING_ROWS = 1440  # divides evenly among three workers and among four


def load():
    """Training images, their one-hot targets, held-out images and their labels."""
    images, labels = load_digits(return_X_y=True)
    train, held_out = np.split(np.random.default_rng(0).permutation(len(labels)), [TRAINING_ROWS])
    return images[train] / 16, np.eye(10)[labels[train]], images[held_out] / 16, labels[held_out]


def initial_weights():
    rng = np.random.default_rng(1)
    return [rng.normal(0, 1 / 8, (64, 64)), np.zeros(64), rng.normal(0, 1 / 8, (64, 10)), np.zeros(10)]


def scores(weights, images):
    w1, b1, w2, b2 = weights
    return em.tanh(images @ w1 + b1) @ w2 + b2


def cross_entropy(scores, targets):
    return -em.mean(em.sum(targets * em.log_softmax(scores, axis=1), axis=1))


def gradients(weights, images, targets):
    with em.GradientTape() as tape:
        tape.watch(weights)
        loss = cross_entropy(scores(weights, images), targets)
    return tape.gradient(loss, weights)


def accuracy(weights, images, labels):
    return np.mean(scores(weights, images).numpy().argmax(axis=1) == labels)
