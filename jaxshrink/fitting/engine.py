"""Fits along a grid of lams, for both ways in. Nothing is raised here: every fit carries its status.

With visible values Python steers the compiled kernels and pads to shared shapes. Under a transformation the same
kernels run in one compiled function, and derivatives are attached to their answer.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, first, namespace, stacked, widened
from jaxshrink.errors import Status
from jaxshrink.fitting import grids, sizes
from jaxshrink.fitting.scaling import Coordinates, in_user_units, standardized
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import NON_NEGATIVE
from jaxshrink.solvers import implicit, routes
from jaxshrink.solvers.batching import in_turn
from jaxshrink.solvers.certificate import Settings, Solution
from jaxshrink.solvers.designs import product
from jaxshrink.solvers.influence import degrees_of_freedom
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.task import Task

SHORT_SOLVES = 64  # parameters up to which a repeated lam costs next to nothing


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

    def at(self, index: Any) -> "Estimates":
        """The fits at a slice or a list of the lams."""
        return Estimates(self.lams[index], self.sd, *(field[:, index] for field in self[2:]))


class FoldEstimates(NamedTuple):
    """The same fields for each of F training sets, on a leading axis."""

    coef: Any
    intercept: Any
    status: Any
    squared_error: Any = None  # on the rows held out, where it came with the fits
    used: Any = None  # (F, p) and the same for all, where ``coef`` leaves out the columns that are 0 in every fit


def solve_visible(
    problem: Problem, lams: Any, settings: Settings, init: Any = None, folds: np.ndarray | None = None, df: bool = True
) -> tuple[Estimates, FoldEstimates]:
    """NumPy fits on all rows, and on the training sets of ``folds`` (n,), which are numbered from 0.

    The training sets share the work of reading the rows. One that this does not suit is marked as not converged.
    The ``df`` may cost more than the fits, and is NaN unless it is asked for.
    """
    p, order = problem.X.shape[1], None
    slices: tuple[slice, ...] = ()
    if folds is not None:
        order, ends = np.argsort(folds, kind="stable"), np.cumsum(np.bincount(folds)).tolist()
        slices = tuple(map(slice, [0, *ends], ends))
    padded = problem.padded(order)
    if init is not None:
        init = np.pad(init[0], [(0, 0)] * (init[0].ndim - 1) + [(0, padded.X.shape[1] - p)]), init[1]
    task, coordinates = standardized(padded, slices, init)
    padded = replace(padded, X=None)  # the standardised copy is enough from here on
    if lams is None:
        task, lams = _visible_grid(padded, task, settings, p)
        lams *= coordinates.lam_unit

    order = np.argsort(-lams, kind="stable")
    descending = lams[order] / coordinates.lam_unit
    if len(lams) > 1 and task.lanes.start[0].size <= SHORT_SOLVES:  # so that all short grids share compiled code
        descending = np.pad(descending, (0, -len(lams) % grids.LENGTH), mode="edge")
    solution = routes.solve(task, descending, settings)
    unsort = slice(len(lams)) if np.all(np.diff(order) > 0) else np.argsort(order)
    if not df:
        solution = solution._replace(df=np.full(solution.kkt.shape, np.nan, lams.dtype))
    fields = _reported(padded, task, coordinates, solution, descending, len(task.resolution))
    coef, *others = (field[:, unsort] for field in fields)
    own = partial(np.require, requirements="W" if folds is None else "WO")  # a view would keep the folds' fits alive
    whole = Estimates(lams, np.array(coordinates.sd[:p]), *map(own, (coef[..., :p], *others)))
    return whole, _of_folds(padded, coordinates, solution, unsort, p)


def _of_folds(problem: Problem, coordinates: Coordinates, solution: Solution, unsort: Any, p: int) -> FoldEstimates:
    """The fits in all lanes but the first. They leave out unused columns unless some must be joined to other fits."""
    theta, used = solution.theta[1:, :, unsort], solution.used
    status = np.where(coordinates.shareable[1:, None, None], solution.status[1:, :, unsort], int(Status.NOT_CONVERGED))
    if used is None or status.any() or problem.y.ndim > 1 or problem.lower is not None or coordinates.origin.any():
        theta, used = widened(theta, used), None
    else:
        centre, unit, origin = (field[used[1:]] for field in coordinates[:3])
        coordinates = coordinates._replace(centre=centre, unit=unit, origin=origin)
        used = np.broadcast_to(used[1 : 1 + p], (len(theta), p))
    coef, intercept = in_user_units(theta, problem, coordinates)
    errors = None if solution.squared_error is None else solution.squared_error[1:, :, unsort]
    return FoldEstimates(coef[..., :p], intercept, status, errors, used)


def default_lams(problem: Problem, settings: Settings) -> np.ndarray:
    """The grid that `solve_visible` would choose."""
    padded = problem.padded()
    task, coordinates = standardized(padded)
    return _visible_grid(padded, task, settings, problem.X.shape[1])[1] * coordinates.lam_unit


def _visible_grid(problem: Problem, task: Task, settings: Settings, n_columns: int) -> tuple[Task, np.ndarray]:
    """The task, starting from its empty fit so that the first lam leaves exact zeros, and the solvers' grid."""
    whole = task._replace(lanes=stacked([first(task.lanes)]), folds=())
    empty = whole.lanes.start[0]
    if whole.lanes.penalty.l1 is not None and not grids.starts_empty(whole):
        solution = routes.solve(whole, grids.empty_lam(empty.dtype), settings)
        empty = widened(solution.theta[0, :, 0], solution.used) if np.all(solution.status == Status.OK) else empty
    return task.starting_at(empty), grids.default_lams(whole, empty, problem.weights, n_columns)


def _mean_deviances(rows: Rows, thetas: Any) -> Any:
    eta = product(thetas, rows.columns)
    if rows.likelihood.least_squares and isinstance(eta, np.ndarray):  # sooner done than compiled
        eta -= rows.y[:, None]
        return np.square(eta, out=eta) @ rows.weights
    return fetched(_mean_deviances_at(rows._replace(columns=None), eta))


@jax.jit
def _mean_deviances_at(rows: Rows, eta: Array) -> Array:
    def of_response(y: Array, etas: Array) -> Array:
        return in_turn(lambda eta: rows.for_response(y).deviances(eta + rows.offset).sum(), etas)  # in cache

    return jax.vmap(of_response)(rows.y, eta)


def _reported(
    problem: Problem, task: Task, coordinates: Coordinates, solution: Solution, lams: Any, size: int
) -> tuple[Any, ...]:
    """The fields of `Estimates` from ``coef`` on, for the first lane, none of whose fits has over ``size`` active."""
    thetas, penalty = widened(solution.theta[0], solution.used), first(task.lanes.penalty)
    deviance = _mean_deviances(task.rows, thetas) if solution.squared_error is None else solution.squared_error[0]
    df = degrees_of_freedom(task.rows, penalty, thetas, lams, size) if solution.df is None else solution.df[0]
    status = namespace(thetas).where(coordinates.shareable[0], solution.status[0], int(Status.NOT_CONVERGED))
    return *in_user_units(thetas, problem, coordinates), status, solution.kkt[0], deviance * problem.weights.sum(), df


@jax.jit
def solve_traced(problem: Problem, lams: Any, settings: Settings, init: Any = None) -> Estimates:
    """Differentiable fits on all rows. A failed one holds harmless numbers until `spoiled` is applied."""
    sizes.require_room_for_hessian(problem)
    problem, sound = problem.sanitized()
    task, coordinates = standardized(problem, (), lax.stop_gradient(init))
    if lams is None:
        task, lams = _traced_grid(problem, task, settings, sound)
        lams *= coordinates.lam_unit
    valid = NON_NEGATIVE.contains(lams)
    working = jnp.where(valid, lams, 1) / coordinates.lam_unit
    solution = _differentiable_solution(task, working, settings, valid & sound)
    size = routes.most_active(task.rows, first(task.lanes.penalty), settings)
    return Estimates(lams, coordinates.sd, *_reported(problem, task, coordinates, solution, working, size))


def _traced_grid(problem: Problem, task: Task, settings: Settings, sound: Array) -> tuple[Task, Array]:
    """As `_visible_grid`. The grid has derivatives like anything else."""
    empty, penalty = task.lanes.start[0], task.lanes.penalty
    # Only for least squares with no free column is it known, without looking, that the start is the empty fit.
    if penalty.l1 is not None and not (problem.likelihood.least_squares and penalty.uniform and not penalty.boxed):
        solution = _differentiable_solution(task, jnp.asarray(grids.empty_lam(empty.dtype)), settings, sound)
        empty = solution.theta[0, :, 0]
    return task.starting_at(empty), grids.default_lams(task, empty, problem.weights, problem.X.shape[1])


def _differentiable_solution(task: Task, lams: Array, settings: Settings, valid: Array) -> Solution:
    order, penalty, m = jnp.argsort(-lams), first(task.lanes.penalty), len(task.resolution)
    solution = routes.solve(*lax.stop_gradient((task, lams[order], settings)))
    thetas, status, kkt = (field[0][:, jnp.argsort(order)] for field in solution[:3])
    status = jnp.where(valid, status, int(Status.BAD_INPUT))
    size = routes.most_active(task.rows, penalty, settings)
    loss = task.rows.condensed() if size == m <= implicit.DENSE else task.rows

    def of_response(own: tuple[tuple[Array, ...], Array, Array]) -> Array:
        response, thetas, ok = loss.for_response(*own[0]), *own[1:]
        attach = partial(implicit.differentiable, response, penalty, size=size)
        return in_turn(lambda fit: attach(*fit), (thetas, lams, ok))

    return Solution(in_turn(of_response, (loss.responses, thetas, status == Status.OK))[None], status[None], kkt[None])


def spoiled(estimates: Estimates, inputs: Any) -> Estimates:
    """``estimates`` with NaN values, and NaN derivatives in ``inputs``, wherever a fit failed."""
    failed = estimates.status != Status.OK
    names = "coef", "intercept", "deviance", "df"
    return estimates._replace(**{name: implicit.spoil(getattr(estimates, name), failed, inputs) for name in names})
