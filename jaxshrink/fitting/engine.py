"""Fits along a grid of lams, for both ways in. Nothing is raised here: every fit carries its status.

With visible values Python steers the compiled kernels and pads to shared shapes. Under a transformation the same
kernels run in one compiled function, and derivatives are attached to their answer.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.errors import Status
from jaxshrink.fitting import grids
from jaxshrink.fitting.scaling import Coordinates, in_user_units, standardized
from jaxshrink.inputs.problem import Problem, round_up
from jaxshrink.objectives import NON_NEGATIVE
from jaxshrink.solvers import implicit, routes
from jaxshrink.solvers.certificate import Settings, Solution
from jaxshrink.solvers.influence import degrees_of_freedom
from jaxshrink.solvers.task import Blocks, Task


class Estimates(NamedTuple):
    """Fits of R responses at L lams. ``coef`` has an axis K before its last if the likelihood has K classes."""

    lams: Any  # (L,)
    sd: Any  # (p,), for the prior's scale
    coef: Any  # (R, L, p)
    intercept: Any  # (R, L)
    status: Any  # (R, L), as are the rest
    kkt: Any
    deviance: Any
    df: Any


class FoldEstimates(NamedTuple):
    """The same fields for each of F training sets, on a leading axis."""

    coef: Any
    intercept: Any
    status: Any


def solve_visible(
    problem: Problem, lams: Any, settings: Settings, init: Any = None, folds: np.ndarray | None = None
) -> tuple[Estimates, FoldEstimates]:
    """NumPy fits on all rows, and on the training sets of ``folds`` (n,), which are numbered from 0.

    The training sets share the work of reading the rows. One that this does not suit is marked as not converged.
    """
    p = problem.X.shape[1]
    padded, blocks = _arranged(problem, folds)
    if init is not None:
        init = np.pad(init[0], [(0, 0)] * (init[0].ndim - 1) + [(0, padded.X.shape[1] - p)]), init[1]
    task, coordinates = standardized(padded, blocks, init)
    lam_unit = np.asarray(coordinates.lam_unit)
    if lams is None:
        lams = _visible_grid(padded, task, settings, p) * lam_unit
    order = np.argsort(-lams, kind="stable")
    descending = lams[order] / lam_unit
    solution = routes.solve(task, descending, settings)

    penalty, size, n_apart = routes.outline(task.lanes.penalty), len(task.resolution), 0
    if solution.df is None and routes.has_sparse_solution(penalty) and penalty.precision is not None:
        size = min(size, round_up(int(_most_active(solution.theta, task)), 64))
    elif solution.df is None and routes.is_wide_ridge(task.rows, penalty):
        n_apart = routes.columns_apart(task.rows, task.lanes.penalty)
    fields = jax.device_get(_reported(padded, task, coordinates, solution, descending, size, n_apart))
    unsort = slice(None) if np.all(np.diff(order) > 0) else np.argsort(order)
    coef, intercept, status, kkt, deviance, df = (field[:, :, unsort] for field in fields)
    coef, sd = coef[..., :p], np.array(coordinates.scale_sd)[:p]
    whole = Estimates(lams, sd, *(np.array(field[0]) for field in (coef, intercept, status, kkt, deviance, df)))
    return whole, FoldEstimates(coef[1:], intercept[1:], status[1:])


def default_lams(problem: Problem, settings: Settings) -> np.ndarray:
    """The grid that `solve_visible` would choose."""
    padded = problem.padded()
    task, coordinates = standardized(padded, None, None)
    return _visible_grid(padded, task, settings, problem.X.shape[1]) * np.asarray(coordinates.lam_unit)


def _arranged(problem: Problem, folds: np.ndarray | None) -> tuple[Problem, Blocks | None]:
    """The problem padded, with each fold's rows together."""
    if folds is None:
        return problem.padded(), None
    order, counts = np.argsort(folds, kind="stable"), np.bincount(folds)
    padded = problem.padded(order)
    n = len(padded.weights)
    even = -(-n // len(counts)) + 1
    size = min(n, even if counts.max() <= even else round_up(int(counts.max()), 16))
    labels = np.pad(folds[order], (0, n - len(folds)), constant_values=len(counts)).astype(np.int32)
    return padded, Blocks(labels, (np.cumsum(counts) - counts).astype(np.int32), size)


def _visible_grid(problem: Problem, task: Task, settings: Settings, n_columns: int) -> np.ndarray:
    whole = _first_lane(task)
    empty = np.asarray(whole.lanes.start)[0]
    if task.lanes.penalty.l1 is not None and not grids.starts_empty(whole):
        solution = jax.device_get(routes.solve(whole, np.full(1, grids.empty_lam(empty.dtype), empty.dtype), settings))
        empty = solution.theta[0, :, 0] if np.all(solution.status == Status.OK) else empty
    return np.asarray(grids.default_lams(whole, empty, problem.weights, n_columns))


def _first_lane(task: Task) -> Task:
    return task._replace(lanes=jax.tree.map(lambda x: np.asarray(x)[:1], task.lanes), blocks=None)


@jax.jit
def _most_active(theta: Array, task: Task) -> Array:
    used = (theta[0] != 0).reshape(*theta.shape[1:3], -1, theta.shape[-1]).any(2)
    return jnp.sum(used | jax.tree.map(lambda x: x[0], task.lanes.penalty).unpenalized(1.0), axis=-1).max() + 1


@partial(jax.jit, static_argnums=(5, 6))
def _reported(
    problem: Problem, task: Task, coordinates: Coordinates, solution: Solution, lams: Array, size: int, n_apart: int
) -> tuple[Array, ...]:
    """The fields of `Estimates` from ``coef`` on, each with a leading axis of lanes: for the last two, just the first."""
    penalty = jax.tree.map(lambda x: x[0], task.lanes.penalty)

    def deviance(y: Array, thetas: Array) -> Array:
        rows = task.rows.for_response(y)
        return jax.vmap(lambda eta: rows.deviances(eta).sum())(rows.eta(thetas)) * problem.weights.sum()

    def df(own: tuple[Array, Array]) -> Array:
        return degrees_of_freedom(task.rows.for_response(own[0]), penalty, own[1], lams, size, n_apart)

    thetas = solution.theta[0]
    dfs = lax.map(df, (task.rows.y, thetas)) if solution.df is None else solution.df[0]
    status = jnp.where(coordinates.shareable[:, None, None], solution.status, int(Status.NOT_CONVERGED))
    estimates = in_user_units(solution.theta, problem, coordinates)
    return *estimates, status, solution.kkt, jax.vmap(deviance)(task.rows.y, thetas)[None], dfs[None]


@jax.jit
def solve_traced(problem: Problem, lams: Any, settings: Settings, init: Any = None) -> Estimates:
    """Differentiable fits on all rows. A failed one holds harmless numbers until `spoiled` is applied."""
    problem, sound = problem.sanitized()
    task, coordinates = standardized(problem, None, lax.stop_gradient(init))
    penalty = jax.tree.map(lambda x: x[0], task.lanes.penalty)
    size = routes.working_set_size(task.rows, penalty, settings) if routes.has_sparse_solution(penalty) else None
    size = size or len(task.resolution)

    def solve(lams: Array, valid: Array) -> Solution:
        order = jnp.argsort(-lams)
        solution = routes.solve(*lax.stop_gradient((task, lams[order], settings)))
        theta, status, kkt = (field[0][:, jnp.argsort(order)] for field in solution[:3])
        status = jnp.where(valid, status, int(Status.BAD_INPUT))
        loss = task.rows.condensed() if size == len(task.resolution) <= implicit.DENSE else task.rows

        def attach(own: tuple[tuple[Array, ...], Array, Array]) -> Array:
            response, thetas, ok = loss.for_response(*own[0]), *own[1:]
            return lax.map(lambda fit: implicit.differentiable(response, penalty, *fit, size), (thetas, lams, ok))

        return Solution(lax.map(attach, (loss.responses, theta, status == Status.OK))[None], status[None], kkt[None])

    if lams is None:
        empty = task.lanes.start[0]
        if penalty.l1 is not None:
            empty = solve(jnp.full(1, grids.empty_lam(empty.dtype), empty.dtype), sound).theta[0, :, 0]
        lams = grids.default_lams(task, empty, problem.weights, problem.X.shape[1]) * coordinates.lam_unit
    valid = NON_NEGATIVE.contains(lams)
    working = jnp.where(valid, lams, 1) / coordinates.lam_unit
    n_apart = routes.columns_apart(task.rows, penalty)
    fields = _reported(problem, task, coordinates, solve(working, valid & sound), working, size, n_apart)
    return Estimates(lams, coordinates.scale_sd, *(field[0] for field in fields))


def spoiled(estimates: Estimates, inputs: Any) -> Estimates:
    """``estimates`` with NaN values, and NaN derivatives in ``inputs``, wherever a fit failed."""
    failed = estimates.status != Status.OK
    names = "coef", "intercept", "deviance", "df"
    return estimates._replace(**{name: implicit.spoil(getattr(estimates, name), failed, inputs) for name in names})
