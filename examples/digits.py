"""The data and the two-layer network that both examples train.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" from the UCI Machine Learning
Repository: https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
`load_digits().DESCR` credits its creators.
"""

import numpy as np
from sklearn.datasets import load_digits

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


def forward(xp, weights, images):
    """`xp` is numpy for arrays, or eagermesh for tensors."""
    w1, b1, w2, b2 = weights
    hidden = xp.tanh(images @ w1 + b1)
    return hidden, hidden @ w2 + b2


def gradients(xp, weights, images, targets):
    """The gradient of the mean cross-entropy, for each weight."""
    hidden, scores = forward(xp, weights, images)
    odds = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    d_scores = (odds / xp.sum(odds, axis=1, keepdims=True) - targets) / images.shape[0]
    d_hidden = d_scores @ weights[2].T * (1 - hidden * hidden)
    return [images.T @ d_hidden, xp.sum(d_hidden, axis=0), hidden.T @ d_scores, xp.sum(d_scores, axis=0)]


def accuracy(weights, images, labels):
    _, scores = forward(np, weights, images)
    return np.mean(scores.argmax(axis=1) == labels)
