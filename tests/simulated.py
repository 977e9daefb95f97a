"""Small data sets. Up to 128 rows and 15 columns, they all share compiled code."""

import numpy as np
from scipy.special import expit


def regression(rng, n=80, p=6):
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, 1 + X[:, :3] @ [1.5, -1, 0.5] + rng.normal(size=n)


def classification(rng, n=80, p=6):
    X, signal = regression(rng, n, p)
    return X, rng.binomial(1, expit((signal - 1) / 2)).astype(float)


def counts(rng, n=80, p=6):
    X, signal = regression(rng, n, p)
    return X, rng.poisson(np.exp(signal / 4)).astype(float)
