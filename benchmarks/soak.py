"""Random awkward problems, each judged by checks that share no code with the package.

    python benchmarks/soak.py [--first N] [--count N]

A fit must meet the optimality conditions, worked out here in extended precision. A refusal must be backed by a rank
test or a linear programme that shows that no single estimate exists, and a problem with none must be refused.
"""

import argparse
import collections
import time
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linprog

import jaxshrink as js

MEANS = {"gaussian": lambda eta: eta, "binomial": lambda eta: 1 / (1 + np.exp(-eta)), "poisson": np.exp}
LIKELIHOODS = {"gaussian": js.Gaussian(), "binomial": js.Binomial(), "poisson": js.Poisson()}


class Trial(NamedTuple):
    family: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    l1_ratio: float | None  # None for no prior
    factor: np.ndarray
    lower: float


def draw_columns(rng: np.random.Generator, n: int, p: int) -> np.ndarray:
    """Correlated, chained, discrete or heavy-tailed columns, some of them redundant."""
    X = rng.normal(size=(n, p))
    match rng.integers(6):
        case 1:
            X += 10 ** rng.uniform(0, 2) * rng.normal(size=(n, 1))
        case 2:
            X = X.cumsum(axis=1)
        case 3:
            X = (rng.random((n, p)) < rng.uniform(0.03, 0.5)).astype(float)
        case 4:
            X = rng.standard_t(1.5, size=(n, p))
        case 5:
            X = rng.poisson(1, size=(n, p)).astype(float)
    if p > 3 and rng.random() < 0.3:
        a, b, c = rng.choice(p, 3, replace=False)
        X[:, a] = [X[:, b], -2 * X[:, b], X[:, b] + X[:, c], np.full(n, 0.1)][rng.integers(4)]
    return X


def draw(seed: int) -> Trial:
    rng = np.random.default_rng(seed)
    n, p = rng.integers(5, 128), rng.integers(*[(1, 16), (1, 16), (32, 64), (448, 512)][rng.integers(4)])
    family, X = rng.choice(list(MEANS)), draw_columns(rng, n, p)
    signal = (X - X.mean(0)) @ (rng.normal(size=p) * (rng.random(p) < max(0.3, 1 / p)))
    signal *= 10 ** rng.uniform(-1, 1) / (signal.std() or 1)
    if family == "gaussian":
        y = (signal + rng.normal(size=n) * 10 ** rng.uniform(-4, 0)) * 10 ** rng.uniform(-6, 6)
    elif family == "binomial":
        y = (signal + rng.normal() + rng.logistic(size=n) > 0).astype(float)
    else:
        y = rng.poisson(np.exp(np.minimum(signal, 5) + rng.uniform(-2, 6))).astype(float)
    weights = [np.ones(n), rng.integers(0, 4, n) + (np.arange(n) < 3), 10 ** rng.uniform(-2, 2, n)][rng.integers(3)]
    offset = rng.normal(size=n) * (rng.random() < 0.3) * (y.std() if family == "gaussian" else 1)
    factor = rng.uniform(0.3, 3, p) if rng.random() < 0.3 else np.ones(p)
    factor[:2] *= rng.random() > 0.15
    l1_ratio = [1.0, 1.0, 0.5, 0.0, None][rng.integers(5 if p < 64 else 4)]
    lower = 0.0 if l1_ratio and p < 16 and rng.random() < 0.2 else -np.inf
    units = 2.0 ** rng.integers(-30, 30, p) if rng.random() < 0.5 else 1
    return Trial(family, X * units, y, weights * 10 ** rng.uniform(-3, 3), offset, l1_ratio, factor, lower)


def standardized(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """The columns on the rows that have weight, with 0 for a constant one, and their sds."""
    X, weights = trial.X[trial.weights > 0].astype(np.longdouble), trial.weights[trial.weights > 0]
    centred = (X - weights @ X / weights.sum()) * (np.ptp(X, axis=0) > 0)
    sd = np.sqrt(weights @ centred**2 / weights.sum())
    return centred / np.where(sd > 0, sd, 1), sd


def has_estimate(trial: Trial) -> bool | None:
    """Whether the free columns are independent and no direction in them improves the fit for ever; None if moot."""
    (Z, sd), y = standardized(trial), trial.y[trial.weights > 0]
    free = (sd > 0) & ((trial.factor == 0) | (trial.l1_ratio is None))
    A = np.column_stack([np.ones(len(y)), Z[:, free]]).astype(float)
    if np.linalg.matrix_rank(A, tol=1e-9) < A.shape[1]:
        return None if trial.lower == 0 else False
    side = {"gaussian": 0 * y, "binomial": 2 * y - 1, "poisson": -1.0 * (y == 0)}[trial.family]
    gains, bounds = (A * side[:, None])[side != 0], [(-1, 1)] + [(max(trial.lower, -1), 1)] * free.sum()
    best = linprog(-gains.sum(0), -gains, np.zeros(len(gains)), A[side == 0], np.zeros(sum(side == 0)), bounds)
    return bool(-best.fun < 1e-7)


def violation(trial: Trial, fit: Any) -> float:
    """The worst breach of the optimality conditions, over what the tolerance and rounding allow."""
    (Z, sd), kept = standardized(trial), trial.weights > 0
    X, y, weights = trial.X[kept].astype(np.longdouble), trial.y[kept], trial.weights[kept]
    lam, ratio = (0, 0) if trial.l1_ratio is None else (fit.lam, trial.l1_ratio)
    mean = MEANS[trial.family](fit.intercept + X @ fit.coef + trial.offset[kept])
    residual, u, l1 = weights * (y - mean), fit.coef * sd, lam * ratio * trial.factor
    pull = residual @ Z - lam * (1 - ratio) * trial.factor * u
    at_zero = np.maximum((pull if trial.lower == 0 else np.abs(pull)) - l1, 0)
    breach = np.append(np.where(u == 0, at_zero, np.abs(pull - l1 * np.sign(u))), np.abs(residual.sum())).max()
    slope = {"gaussian": 1, "binomial": mean * (1 - mean), "poisson": mean}[trial.family]
    rounding = (
        1e-14
        * weights
        @ (np.abs(y) + slope * (1 + abs(fit.intercept) + np.abs(X) @ np.abs(fit.coef) + np.abs(u).sum()))
    )
    return (
        np.inf
        if (fit.coef < trial.lower).any()
        else breach / (2e-6 * (lam * l1.any() or np.abs(residual).sum()) + rounding)
    )


def judge(seed: int) -> str:
    trial = draw(seed)
    model = trial.X, trial.y, LIKELIHOODS[trial.family]
    options = {"weights": trial.weights, "offset": trial.offset, "lower": 0 if trial.lower == 0 else None}
    exists = has_estimate(trial)
    try:
        if trial.l1_ratio is None:
            fits = [js.fit(*model, **options)]
        else:
            priors = {0: js.GaussianPrior(factor=trial.factor), 1: js.LaplacePrior(factor=trial.factor)}
            prior = priors.get(trial.l1_ratio, js.ElasticNetPrior(trial.l1_ratio, factor=trial.factor))
            path = js.path(*model, prior, **options)
            cold = js.fit(*model, prior, lam=path.lams[-1] / 10, **options)
            fits = [*path[::11], cold]
    except js.NoSolutionError:
        return "WRONGLY REFUSED" if exists else "rightly refused"
    except js.ConvergenceError:
        return "NOT CONVERGED"
    return "WRONG" if exists is False or not all(violation(trial, fit) <= 1 for fit in fits) else "right"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    options, tally, slowest = parser.parse_args(), collections.Counter(), 0.0
    for seed in range(options.first, options.first + options.count):
        start = time.perf_counter()
        with np.errstate(over="ignore"):
            outcome = judge(seed)
        tally[outcome] += 1
        slowest = max(slowest, time.perf_counter() - start)
        if outcome.isupper():
            trial = draw(seed)
            print(f"seed {seed}: {outcome} ({trial.family}, {trial.X.shape}, l1_ratio {trial.l1_ratio})", flush=True)
    print(
        ", ".join(f"{count} {outcome.lower()}" for outcome, count in tally.most_common()), f"(slowest {slowest:.0f} s)"
    )
    return any(outcome.isupper() for outcome in tally)


if __name__ == "__main__":
    raise SystemExit(main())
