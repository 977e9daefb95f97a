"""Textbook answers in NumPy. They share no code with the package."""

import numpy as np
from scipy.special import expit


def spread(X, weights=None, intercept=True):
    """Each column's centre and sd, with divisor sum(weights)."""
    centre = np.average(X, axis=0, weights=weights) * intercept
    return centre, np.sqrt(np.average((X - centre) ** 2, axis=0, weights=weights))


def ridge_path(X, y, lams, scale=None):
    """Coefficients (L, p), intercepts (L,) and degrees of freedom (L,), by the SVD."""
    centre, sd = spread(X)
    scale = 1 / sd if scale is None else scale
    U, d, Vt = np.linalg.svd((X - centre) * scale, full_matrices=False)
    shrunk = d / (d**2 + np.asarray(lams, float)[:, None])
    coef = (shrunk * (U.T @ (y - y.mean()))) @ Vt * scale
    return coef, y.mean() - coef @ centre, shrunk @ d


def soft_threshold(value, by):
    return np.sign(value) * np.maximum(np.abs(value) - by, 0)


def irls(X, y, start, steps):
    """The iterates (steps, 1 + p) of logistic regression by iteratively reweighted least squares."""
    A, iterates = np.column_stack([np.ones(len(y)), X]), [start]
    for _ in range(steps):
        eta = A @ iterates[-1]
        variance = expit(eta) * expit(-eta)
        working = eta + (y - expit(eta)) / variance
        iterates.append(np.linalg.solve(A.T * variance @ A, A.T @ (variance * working)))
    return np.array(iterates[1:])


def violation(X, y, coef, intercept, *, l1=0.0, l2=0.0, mean=lambda eta: eta, weights=None, offset=0.0):
    """The worst breach of the elastic net's optimality conditions, for a canonical link and the default scale.

    It is relative to the largest of ``l1``, or if that is 0 to the size of the gradient's terms.
    """
    weights = np.ones(len(y)) if weights is None else weights
    centre, sd = spread(X, weights)
    residual = weights * (y - mean(intercept + X @ coef + offset))
    pull = residual @ (X - centre) / sd - l2 * coef * sd
    breach = np.where(coef == 0, soft_threshold(pull, l1), pull - l1 * np.sign(coef))
    return np.abs(np.append(breach, residual.sum())).max() / (np.max(l1) or np.abs(residual).sum())
