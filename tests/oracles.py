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


def proximal_gradient(X, score, *, smooth=None, prox=None, weights=None, offset=0.0, classes=None, rate=0.3):
    """The coefficients and intercept that minimise a loss and a penalty, by small steps, to nearly full precision.

    ``score(eta)`` is each row's derivative of the log-likelihood, ``smooth(coef)`` the gradient of a smooth penalty and
    ``prox(coef, step)`` the proximal map of the rest.
    """
    weights = np.ones(len(X)) if weights is None else weights
    shape = () if classes is None else (classes,)
    coef, intercept = np.zeros((X.shape[1], *shape)), np.zeros(shape)
    step = rate / np.linalg.norm(np.column_stack([np.ones(len(X)), X]) * np.sqrt(weights)[:, None], 2) ** 2
    for _ in range(200_000):
        pull = (weights * score(X @ coef + intercept + offset).T).T
        moved = coef + step * (X.T @ pull - (smooth(coef) if smooth else 0))
        moved, shift = prox(moved, step) if prox else moved, step * pull.sum(0)
        if max(np.abs(moved - coef).max(), np.abs(shift).max()) < 3e-16:
            return coef, intercept
        coef, intercept = moved, intercept + shift
    raise AssertionError("the oracle did not converge")


def shrink_groups(u, groups, by):
    """The proximal map of the sum over groups of ``by[g] * norm(u[g])``."""
    norms = np.sqrt(np.bincount(groups, u**2))
    return u * np.maximum(1 - by / np.maximum(norms, 1e-300), 0)[groups]


def differences(function, size, h=1e-3):
    """The gradient and Hessian at 0 of a function of ``size`` numbers, by central differences of fourth order."""

    def along(direction):
        values = np.array([function(k * h * direction) for k in (-2, -1, 1, 2)])
        return values @ [1, -8, 8, -1] / (12 * h), (values @ [-1, 16, 16, -1] - 30 * centre) / (12 * h**2)

    centre, axes = function(np.zeros(size)), np.eye(size)
    gradient, diagonal = np.transpose([along(axis) for axis in axes])
    hessian = np.diag(diagonal)
    for i, j in zip(*np.triu_indices(size, 1), strict=True):
        hessian[i, j] = hessian[j, i] = (along(axes[i] + axes[j])[1] - diagonal[i] - diagonal[j]) / 2
    return gradient, hessian
