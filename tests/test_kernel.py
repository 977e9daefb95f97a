"""The pivoting kernel by itself, against the optimality conditions of its quadratic model."""

import jax
import numpy as np
import pytest

from jaxshrink.solvers import pivoting


@jax.jit
def minimized(hessian, swept, start, *problem):
    tableau = pivoting.swept_on(pivoting.unswept(hessian, np.full(len(start), 2e-9)), swept)
    return pivoting.minimize_model(tableau, start, *problem, np.full(len(start), 1e-9))[1]


def breach(theta, gradient, l1, lower, upper):
    rising = np.where(theta < upper, gradient + np.where(theta < 0, -l1, l1), 0)
    falling = np.where(theta > lower, -gradient + np.where(theta > 0, -l1, l1), 0)
    return -min(rising.min(), falling.min())


@pytest.mark.parametrize("size", [12, 100, 420])  # updates made at once, saved up, and read by rows
def test_one_call_ends_at_the_minimiser_from_any_start_and_any_sweep(rng, x64, size):
    for _ in range(5):
        X = (rng.normal(size=(2 * size, size)) + rng.normal(size=(2 * size, 1))) * rng.uniform(0.3, 3, size)
        hessian, gradient = X.T @ X / len(X), rng.normal(size=size)
        l1 = rng.choice([0, 0.1, 0.5, 2], size)
        lower = rng.choice([-np.inf, -np.inf, -0.2, 0, 0.1], size)
        upper = np.maximum(rng.choice([np.inf, np.inf, 0.3, 0, -0.1], size), lower)
        start = np.clip(rng.normal(size=size) * rng.integers(0, 2, size), lower, upper)
        theta = np.asarray(minimized(hessian, rng.random(size) < 0.5, start, gradient, l1, lower, upper))
        assert np.all((theta >= lower) & (theta <= upper))
        assert breach(theta, gradient + hessian @ (theta - start), l1, lower, upper) < 1e-6


@pytest.mark.parametrize("distinct", [25, 100])
def test_a_second_call_finishes_a_singular_lasso_from_cold(rng, x64, distinct):
    limit = np.full(100, np.inf)
    for _ in range(5):
        X = (rng.normal(size=(30, distinct)) + rng.normal(size=(30, 1)))[:, np.arange(100) % distinct]
        hessian, linear, theta = X.T @ X / 30, X.T @ rng.normal(size=30) / 30, np.zeros(100)
        l1 = np.full(100, 1e-3) if distinct < 100 else rng.uniform(1e-4, 3e-3, 100)
        for _ in range(2):
            theta = np.asarray(minimized(hessian, theta != 0, theta, hessian @ theta - linear, l1, -limit, limit))
        assert breach(theta, hessian @ theta - linear, l1, -limit, limit) < 1e-8
