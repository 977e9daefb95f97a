"""The problems that the benchmarks solve, and a check of their answers that shares no code with any contestant."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import expit, softmax

FOLDS = 10
CLASSES = 5
MEANS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gaussian": lambda eta: eta,
    "binomial": expit,
    "poisson": np.exp,
    "multinomial": lambda eta: softmax(eta, axis=-1),
}


class Workload(NamedTuple):
    family: str
    rows: int
    columns: int
    depth: float  # the last lam over the first
    l1_ratio: float = 1.0
    design: str = "correlated"
    has_folds: bool = True

    def shrunk(self, factor: float) -> "Workload":
        return self._replace(rows=max(int(self.rows / factor), 100), columns=max(int(self.columns / factor), 10))


WORKLOADS = {
    "gaussian_small": Workload("gaussian", 1_000, 100, 1e-3),
    "gaussian_tall": Workload("gaussian", 20_000, 500, 1e-3),
    "gaussian_wide": Workload("gaussian", 500, 20_000, 1e-2),
    "logistic_tall": Workload("binomial", 20_000, 200, 1e-3),
    "logistic_wide": Workload("binomial", 500, 10_000, 5e-2),
    "gaussian_square": Workload("gaussian", 1_000, 1_000, 1e-3),
    "elastic_net": Workload("gaussian", 10_000, 300, 1e-3, l1_ratio=0.5),
    "ridge": Workload("gaussian", 10_000, 300, 1e-4, l1_ratio=0.0),
    "poisson": Workload("poisson", 10_000, 100, 1e-3),
    "multinomial": Workload("multinomial", 3_000, 50, 1e-3),
    "single_path": Workload("gaussian", 20_000, 500, 1e-3, has_folds=False),
    "chained_dense": Workload("gaussian", 5_000, 500, 1e-3, design="chained"),
    "logistic_counts": Workload("binomial", 5_000, 200, 1e-3, design="counts"),
    "gaussian_large": Workload("gaussian", 5_000, 2_000, 1e-3),
    "logistic_few_rows": Workload("binomial", 200, 2_000, 1e-2),
    "poisson_middling": Workload("poisson", 2_000, 500, 1e-3),
    "multinomial_middling": Workload("multinomial", 1_000, 500, 3e-2),
    "diabetes": Workload("gaussian", 442, 64, 1e-4, design="diabetes"),
}


class Problem(NamedTuple):
    family: str
    l1_ratio: float
    X: Any  # (n, p), dense or sparse
    y: np.ndarray  # (n,)
    lams: np.ndarray  # (L,), for a loss that is summed over the rows
    folds: np.ndarray | None  # (n,)


def simulate(workload: Workload, seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    if workload.design == "diabetes":
        X, y = diabetes()
    else:
        X = design(workload.design, workload.rows, workload.columns, rng)
        # Effects alternate in sign and die away, except that every chained column has one.
        p, K = workload.columns, CLASSES if workload.family == "multinomial" else 1
        coef = rng.standard_normal(p) if workload.design == "chained" else (-np.exp(-0.1)) ** np.arange(p)
        y = response(workload.family, X @ np.column_stack([np.roll(coef, k * p // K) for k in range(K)]), rng)
    problem = posed(workload.family, X, y, workload.depth, workload.l1_ratio)
    return problem if workload.has_folds else problem._replace(folds=None)


def design(kind: str, n: int, p: int, rng: np.random.Generator) -> np.ndarray:
    """Normal columns with every correlation 0.5, or with 0.9 between neighbours; or counts, like words in documents."""
    if kind == "counts":
        return rng.poisson(rng.gamma(2, 0.5, (n, 1)) * rng.permutation(np.geomspace(0.05, 5, p))).astype(float)
    X = rng.standard_normal((n, p))  # changed in place, so that a large X is never held twice
    if kind == "chained":
        for j in range(1, p):
            X[:, j] = 0.9 * X[:, j - 1] + np.sqrt(1 - 0.9**2) * X[:, j]
    else:
        X += rng.standard_normal((n, 1))
    return X


def response(family: str, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``y`` (n,), from a ``signal`` (n, K) in any units."""
    eta = (signal - signal.mean(0)) / signal.std(0)
    if family == "gaussian":
        y = 3 * eta[:, 0] + rng.standard_normal(len(eta))
        return y / y.std()  # glmnet divides the ridge part of its penalty by this
    if family == "multinomial":
        return (2 * eta + rng.gumbel(size=eta.shape)).argmax(1).astype(float)
    return (rng.binomial(1, expit(3 * eta)) if family == "binomial" else rng.poisson(np.exp(eta)))[:, 0].astype(float)


def diabetes() -> tuple[np.ndarray, np.ndarray]:
    """The data of Efron, Hastie, Johnstone and Tibshirani (2004), from scikit-learn, with squares and interactions."""
    from sklearn.datasets import load_diabetes

    X, y = load_diabetes(return_X_y=True)
    pairs = [(i, j) for i in range(10) for j in range(i, 10) if (i, j) != (1, 1)]  # sex has only two values
    return np.column_stack([X, *(X[:, i] * X[:, j] for i, j in pairs)]), y


def posed(family: str, X: Any, y: np.ndarray, depth: float, l1_ratio: float = 1.0, count: int = 100) -> Problem:
    """The problem on ``count`` lams, from the one at which the first column enters down to ``depth`` times that."""
    Y = targets(family, y)
    entry = np.abs(X.T @ (Y - Y.mean(0)) / moments(X, np.ones(len(y)))[1][:, None]).max()
    lams = entry / max(l1_ratio, 0.01) * np.geomspace(1, depth, count)
    return Problem(family, l1_ratio, X, y, lams, np.arange(len(y)) % FOLDS)


def targets(family: str, y: np.ndarray) -> np.ndarray:
    """What the means estimate (n, K)."""
    return 1.0 * (y[:, None] == np.unique(y)) if family == "multinomial" else y[:, None]


def moments(X: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and standard deviations (1 where constant), with no dense copy of ``X``."""
    share = weights / weights.sum()
    squares = share @ X.power(2) if scipy.sparse.issparse(X) else np.einsum("i,ij,ij->j", share, X, X)
    mean = share @ X
    variance = squares - mean**2
    return mean, np.sqrt(np.where(variance > 1e-12 * squares, variance, 1))


def stacked(intercept: Any, coef: Any) -> np.ndarray:
    """A path's parameters (L, 1 + p, K) in float64, with the intercept first."""
    params = np.concatenate([np.asarray(intercept)[:, None], np.asarray(coef)], axis=1, dtype=float)
    return params.reshape(*params.shape[:2], -1)


def violation(problem: Problem, params: np.ndarray, rows: np.ndarray | None = None) -> float:
    """The worst breach of the optimality conditions on standardised columns, relative to lam, by `stacked` ``params``.

    They may stop short of the last lam. ``rows`` (n,) marks those that were fitted, if not all.
    """
    family, l1_ratio, X, y, lams, _ = problem
    (n, p), (L, _, K) = X.shape, params.shape
    weights = np.ones(n) if rows is None else 1.0 * rows
    mean, sd = (moment[:, None, None] for moment in moments(X, weights))
    lams, coef = lams[:L, None] * weights.mean(), params[:, 1:].transpose(1, 0, 2)
    eta = params[:, 0] + (X @ coef.reshape(p, -1)).reshape(n, L, K)
    residuals = weights[:, None, None] * (targets(family, y)[:, None] - MEANS[family](eta))
    totals = residuals.sum(0)
    slope = ((X.T @ residuals.reshape(n, -1)).reshape(p, L, K) - mean * totals) / sd / lams
    excess = np.abs(slope - (1 - l1_ratio) * coef * sd - l1_ratio * np.sign(coef)) - l1_ratio * (coef == 0)
    return float(np.max([excess.max(), np.abs(totals / lams).max()]))


def many_responses(n: int, p: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``X``, responses (n, count) whose signals differ in strength, and 20 lams for ridge in the columns' units."""
    X, Y = rng.standard_normal((n, p)), rng.standard_normal((n, count))
    for start in range(0, count, 1_000):
        some = Y[:, start : start + 1_000]
        some += X @ rng.normal(0, rng.uniform(0.01, 0.1, some.shape[1]), (p, some.shape[1]))
    return X, Y, np.geomspace(1e5, 1, 20)


def ridge_error(X: np.ndarray, Y: np.ndarray, lams: np.ndarray, curves: Any, coef: Any) -> float:
    """The worst relative error of the leave-one-out ``curves`` (L, K) and the best ``coef`` (p, K), on 50 responses."""
    some = np.linspace(0, Y.shape[1] - 1, 50).astype(int)
    curves, coef, Y = np.asarray(curves)[:, some], np.asarray(coef)[:, some], Y[:, some] - Y[:, some].mean(0)
    U, s, Vt = np.linalg.svd(X - X.mean(0), full_matrices=False)
    kept, rotated = s**2 / (s**2 + lams[:, None]), U.T @ Y
    residuals = (Y - U @ (kept[:, :, None] * rotated)) / (1 - 1 / len(X) - kept @ U.T**2)[:, :, None]
    exact = Vt.T @ (s[:, None] / (s[:, None] ** 2 + lams[curves.argmin(0)]) * rotated)
    errors = np.abs(curves / (residuals**2).mean(1) - 1), np.abs(coef - exact) / np.abs(exact).max(0)
    return float(np.max([error.max() for error in errors]))
