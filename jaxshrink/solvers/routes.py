"""The one place that picks a solver from a problem's structure."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxshrink.arrays import first, is_traced, namespace, stacked, unstacked, widened
from jaxshrink.errors import Status
from jaxshrink.solvers import bases, direct, lasso, team, working_sets
from jaxshrink.solvers.batching import each, in_turn, piecemeal, serial_blas
from jaxshrink.solvers.certificate import Settings, Solution, certify, verdict
from jaxshrink.solvers.designs import SparseColumns
from jaxshrink.solvers.factored import Factored
from jaxshrink.solvers.losses import Loss, Moments, Rows
from jaxshrink.solvers.matrix_free import Coarse, MatrixFree
from jaxshrink.solvers.newton import Model, walk
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane, Task

DENSE = 4096  # the most parameters whose Hessian is formed when there is another way
DENSE_FOR_SPARSE = 64  # the same for sparse columns, whose products cost far less than their Hessian
MOST_CURVATURES = 2**27  # the same for the second derivatives of all rows, of which K classes have K^2 each
NARROW = 384  # columns up to which working sets do not pay
NARROW_GLM = 160  # the same on a GLM's long path, where a set's Hessians cost less and last longer
MOST_MOMENTS = 2**27  # entries in all lanes' Gram matrices, past which a lasso takes working sets
WELL_HELD = 1e-5  # a ridge's precision over the loss's curvature, from which conjugate gradients take few steps
ROOMY = 4  # rows for each parameter, under which a ridge GLM nearly fits them all and folds differ in their Hessians
LONG = 20  # lams in a long path
BATCH_ENTRIES = 2**23  # the most matrix entries that one lane's fits may hold side by side


def solve(task: Task, lams: Any, settings: Settings) -> Solution:
    """The fits (F, R, L, ...) of a task at descending ``lams`` (L,).

    | structure                                  | solver                                                  |
    |--------------------------------------------|---------------------------------------------------------|
    | L1 penalty or group norms, many columns    | `working_sets`, with Newton's method on each            |
    | ridge, many more columns than rows         | one of those below, in the `row_space`                  |
    | least squares, quadratic penalty           | `direct`                                                |
    | least squares, lasso, values visible       | `lasso`                                                 |
    | GLM, no prior                              | Newton's method, on `orthonormal` columns               |
    | GLM, many rows, several fits               | a `team`, whose gradients are one product               |
    | GLM, few rows, long ridge path             | Newton's method, `Coarse`                               |
    | sparse columns, unless moments will do     | Newton's method, `MatrixFree`                           |
    | group norms, or very many parameters       | Newton's method, `MatrixFree`                           |
    | anything else                              | Newton's method, `Factored`; on moments if least squares |
    """
    rows, lanes = task.rows, task.lanes
    penalty, (m, n) = first(lanes.penalty), rows.columns.shape
    classes, visible = math.prod(rows.likelihood.eta_shape), not is_traced(task, lams, settings)
    is_sparse, is_brisk = isinstance(rows.columns, SparseColumns), visible and not settings.cautious

    if has_sparse_solution(penalty) and not settings.cautious and not has_too_many_classes(rows):
        if not visible and (size := most_active(rows, penalty, settings)) < m:
            return _on_fixed_sets(task, lams, settings, size)
        if visible and _is_wide(task, len(lams)):
            return _on_growing_sets(task, lams, settings, m if is_sparse else min(m, DENSE // classes))
    if penalty.groups is not None and is_brisk and m > max(2 * n, DENSE // 2):
        return _on_growing_sets(task, lams, settings, m)
    if is_brisk and not settings.side_by_side and _is_well_held_ridge(task, lams):
        settings = replace(settings, coarse=True)
    if is_wide_ridge(rows, penalty) and not settings.cautious:
        settings = replace(settings, max_active=columns_apart(rows, lanes.penalty))
        return each(_in_row_space, lanes, rows, task.resolution, lams, settings, side_by_side=settings.side_by_side)
    if rows.likelihood.least_squares:
        if m <= DENSE and (task.folds or not penalty.is_quadratic or (is_sparse and not settings.cautious)):
            return _by_moments(task, lams, settings)
    elif is_brisk and _is_tall(task) and len(lams) > 1 and _method(rows, penalty, settings) is Factored:
        return _as_team(task, lams, settings)
    return each(_on_rows, lanes, rows, task.resolution, lams, settings, side_by_side=settings.side_by_side)


def _is_tall(task: Task) -> bool:
    """Whether reading the rows is the cost, and all folds have much the same Hessian, as ridge helps them to."""
    (m, n), size, penalty = task.rows.columns.shape, task.lanes.start[0, 0].size, task.lanes.penalty
    is_ridge = penalty.l1 is None and penalty.precision is not None
    has_room = len(task.lanes.start) * size**2 <= max(team.ROOM, n * size)
    return has_room and n * size > 5e5 and n > (ROOMY if is_ridge else 9) * m


def _is_well_held_ridge(task: Task, lams: Any) -> bool:
    """Whether a GLM's ridge path would need many large Hessians, each so well conditioned that products do better."""
    rows, penalty, (m, n) = task.rows, first(task.lanes.penalty), task.rows.columns.shape
    classes, is_ridge = math.prod(rows.likelihood.eta_shape), penalty.is_quadratic and penalty.is_diagonal
    is_large = classes * min(m, n) > NARROW and n <= ROOMY * m * classes and not has_too_many_classes(rows)
    if rows.likelihood.least_squares or not (is_ridge and is_large and len(lams) >= LONG):
        return False
    curvature = np.abs(rows.for_response(rows.y[0]).visible_curvatures(task.lanes.start[0, 0])).sum() / classes
    return bool(np.all(((lams.min() * penalty.diagonal() > WELL_HELD * curvature) | penalty.pinned)[1:]))


def _is_wide(task: Task, n_lams: int) -> bool:
    """Whether working sets pay."""
    rows, (m, n), size = task.rows, task.rows.columns.shape, task.lanes.start[0, 0].size
    is_long = n_lams >= LONG and not isinstance(rows.columns, SparseColumns)
    if rows.likelihood.least_squares:  # one tableau serves a whole path, which pays for more idle columns
        has_room = len(task.lanes.start) * m**2 <= MOST_MOMENTS
        return m > max(2 * n, NARROW) or m > (DENSE if is_long and has_room else DENSE // 4)
    if is_long and size == m and not _is_tall(task):
        return m > NARROW_GLM
    return m > max(n, NARROW) or size > DENSE // 4


def has_sparse_solution(penalty: Penalty) -> bool:
    return penalty.l1 is not None and penalty.groups is None and penalty.is_diagonal


def is_wide_ridge(rows: Rows, penalty: Penalty) -> bool:
    m, n = rows.columns.shape
    is_ridge = penalty.is_quadratic and penalty.is_diagonal and not _is_flat(penalty)
    return is_ridge and m > 2 * n + 1 and not isinstance(rows.columns, SparseColumns)


def has_too_many_classes(rows: Rows) -> bool:
    """Whether their Hessian is out of reach on any set of columns."""
    return any(
        len(rows.weights) * classes**2 > MOST_CURVATURES or classes > DENSE // 8
        for classes in rows.likelihood.eta_shape
    )


def most_active(rows: Rows, penalty: Penalty, settings: Settings) -> int:
    """The most columns that can be active under a transformation. A lasso needs no more than there are rows."""
    m, n = rows.columns.shape
    if not has_sparse_solution(penalty):
        return m
    usual = max(2 * n, 128) if penalty.precision is None else max(4 * n, 1024)
    return min(m, min(usual, DENSE // 2) if settings.max_active is None else settings.max_active + 2)


def columns_apart(rows: Rows, penalty: Penalty) -> int:
    """How many columns of a wide ridge problem stay out of the row space: the intercept, and the (nearly) free."""
    n = rows.columns.shape[1]
    if is_traced(penalty):
        return 1 if penalty.uniform else n + 1
    precision = np.where(penalty.pinned, np.inf, np.asarray(penalty.precision))[..., 1:]
    typical = np.median(precision[precision < np.inf]) if np.any(precision < np.inf) else 0
    return 1 + min(int(np.sum(precision <= 1e-4 * typical, axis=-1).max()), n)


def _is_flat(penalty: Penalty) -> bool:
    return penalty.is_quadratic and penalty.precision is None


def _method(loss: Loss, penalty: Penalty, settings: Settings) -> type[Model]:
    if settings.coarse:
        return Coarse
    if penalty.groups is not None:
        return MatrixFree
    if isinstance(loss, Moments):
        return Factored
    (m, n), classes = loss.columns.shape, math.prod(loss.likelihood.eta_shape)
    if isinstance(loss.columns, SparseColumns):
        return MatrixFree if m * classes > DENSE_FOR_SPARSE else Factored
    # Classes multiply the cost of factoring by their cube, and that of a product only by their number.
    most = max(DENSE // 4, n // 2) if classes > 1 and not settings.cautious else DENSE
    is_large = m * classes > min(most, DENSE) or has_too_many_classes(loss)
    return MatrixFree if is_large and not _is_flat(penalty) else Factored


def _is_plain_lasso(penalties: Penalty, lams: Array) -> bool:
    """Whether every fit is sure to exist, and all lie on one path with no limit but 0."""
    if penalties.l1 is None or penalties.precision is not None or penalties.groups is not None:
        return False
    is_open = np.isin(np.abs([penalties.lower, penalties.upper]), (0, np.inf)).all(0)
    return (
        len(lams) > 1
        and bool(lams.min() > 0)
        and bool(np.all(((penalties.l1 > 0) & is_open | penalties.pinned)[:, 1:]))
    )


def _by_moments(task: Task, lams: Array, settings: Settings) -> Solution:
    """Least squares, from one reading of the rows."""
    by_fold, visible = task.by_fold(lambda rows, _: rows.moments()), not is_traced(task, lams, settings)
    lanes = task.lanes._replace(data=task.by_lane(by_fold))
    solver = _by_pivoting if visible and _is_plain_lasso(lanes.penalty, lams) and not settings.cautious else _on_moments
    solution = each(solver, lanes, task.resolution, lams, settings, side_by_side=settings.side_by_side)
    if not visible:
        return solution
    judges = [first(lanes.data), *by_fold[: len(task.folds)]]
    return solution._replace(squared_error=task.squared_errors(judges, solution.theta))


def _by_pivoting(lane: Lane, resolution: Array, lams: Array, settings: Settings) -> Solution:
    return _for_each_response(lasso.walk, lane.data, lane, lams, settings)


def _on_moments(lane: Lane, resolution: Array, lams: Array, settings: Settings) -> Solution:
    """The least-squares fits (R, L, m) of one lane."""
    moments: Moments = lane.data
    if lane.penalty.is_quadratic:
        return direct.solve(moments, lane.penalty, lams, resolution, settings)
    return _by_newton(moments, lane, lams, settings)


def _on_rows(lane: Lane, rows: Rows, resolution: Array, lams: Array, settings: Settings) -> Solution:
    """The fits (R, L, ...) of one lane."""
    rows, penalty = rows._replace(weights=lane.data), lane.penalty
    if isinstance(rows.columns, SparseColumns):  # a change of basis would fill them in
        return _by_newton(rows, lane, lams, settings)
    if rows.likelihood.least_squares and penalty.is_quadratic and (len(resolution) <= DENSE or _is_flat(penalty)):
        return direct.solve(rows, penalty, lams, resolution, settings)
    if not _is_flat(penalty):
        return _by_newton(rows, lane, lams, settings)
    basis = bases.orthonormal(rows, penalty, resolution)
    settings = replace(settings, max_iter=jnp.where(basis.exists, settings.max_iter, 0))
    solution = _by_newton(basis.rows, lane._replace(start=basis.to_new(lane.start)), lams, settings)
    status = jnp.where(basis.exists, solution.status, int(Status.NO_SOLUTION))
    return Solution(basis.to_old(solution.theta), status, solution.kkt)


def _by_newton(loss: Loss, lane: Lane, lams: Array, settings: Settings) -> Solution:
    """Side by side, the grid is cut into as many strands as memory allows."""
    walker, size = partial(walk, method=_method(loss, lane.penalty, settings)), lane.start[0].size
    footprint = size * max(size, loss.responses[0].shape[-1]) * len(lane.start)
    strands = min(len(lams), max(1, BATCH_ENTRIES // footprint)) if settings.side_by_side else 1
    return _for_each_response(walker, loss, lane, lams, settings, strands)


def _for_each_response(
    walker: Callable[..., Solution], loss: Loss, lane: Lane, lams: Array, settings: Settings, strands: int = 1
) -> Solution:
    """The fits (R, L, ...)."""

    def solve_response(own: tuple[tuple[Array, ...], Array]) -> Solution:
        down = partial(walker, loss.for_response(*own[0]), lane.penalty, start=own[1], settings=settings)
        if strands > 1:
            return _braided(jax.vmap(down)(_strands(lams, strands)), len(lams))
        return piecemeal(partial(down, lams), settings.side_by_side)

    responses = loss.responses, lane.start
    return jax.vmap(solve_response)(responses) if settings.side_by_side else in_turn(solve_response, responses)


def _strands(lams: Array, count: int) -> Array:
    """Deal ``lams`` (L,) out to ``count`` rows, so that all rows are at neighbouring lams at each step."""
    return namespace(lams).pad(lams, (0, -len(lams) % count), mode="edge").reshape(-1, count).T


def _braided(solution: Solution, length: int) -> Solution:
    """Undo `_strands`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:length], solution)


def _as_team(task: Task, lams: Array, settings: Settings) -> Solution:
    """A team cannot tell whether an estimate exists. Unless the prior sees to that, each lane's last is confirmed."""
    with serial_blas(bool(task.folds)):
        solution = team.solve(task, np.asarray(lams), settings)
    lanes, penalty = task.lanes, task.lanes.penalty
    if penalty.curved is None and not any(lane.unpenalized(lams[-1])[1:].any() for lane in unstacked(penalty)):
        return solution
    lanes = lanes._replace(start=np.where(solution.status.any(), lanes.start, solution.theta[:, :, -1]))
    last = each(_on_rows, lanes, task.rows, task.resolution, lams[-1:], settings, side_by_side=settings.side_by_side)
    return solution._replace(status=np.where(last.status == Status.OK, solution.status, int(Status.NOT_CONVERGED)))


def _in_row_space(lane: Lane, rows: Rows, resolution: Array, lams: Array, settings: Settings) -> Solution:
    assert settings.max_active is not None
    rows = rows._replace(weights=lane.data)
    basis = bases.row_space(rows, lane.penalty, resolution, settings.max_active)
    reduced = Lane(lane.data, basis.penalty, basis.to_new(lane.start))
    # The certificate that counts is on the original columns, so leave it some room.
    inner = _on_rows(reduced, basis.rows, basis.resolution, lams, replace(settings, tol=settings.tol / 16))
    theta = basis.to_old(inner.theta)

    def check(y: Array, theta: Array, lam: Array) -> Array:
        return certify(rows.for_response(y).at(theta), lane.penalty, theta, lam, settings.tol)

    kkt = jax.vmap(jax.vmap(check, (None, 0, 0)), (0, 0, None))(rows.y, theta, lams)
    status = jnp.where(inner.status == Status.OK, verdict(kkt <= settings.tol), inner.status)
    return Solution(theta, status, kkt, inner.df)


def _response(task: Task, index: Array | int) -> tuple[Rows, Lane]:
    return task.rows.for_response(task.rows.y[index]), task.lanes._replace(start=task.lanes.start[:, index])


def _on_growing_sets(task: Task, lams: Array, settings: Settings, largest: int) -> Solution:
    responses = (_response(task, index) for index in range(len(task.rows.y)))
    solutions = [working_sets.solve_growing(*own, lams, settings, largest) for own in responses]
    used = np.any([own.used for own in solutions], axis=0)
    alike = [Solution(widened(own.theta, own.used[used]), own.status, own.kkt) for own in solutions]
    return stacked(alike, axis=1)._replace(used=used)


def _on_fixed_sets(task: Task, lams: Array, settings: Settings, size: int) -> Solution:
    indices = jnp.arange(len(task.rows.y))
    solution = in_turn(lambda index: working_sets.solve_fixed(*_response(task, index), lams, settings, size), indices)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), solution)
