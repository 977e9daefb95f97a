"""Which columns a sparse fit is likely to need, and the check of all the others once it has been made on those."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxshrink.arrays import aligned, fetched, local
from jaxshrink.errors import Status
from jaxshrink.solvers.certificate import Solution, yardstick
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane

FEW_ROWS = 2048  # up to which a sum in float32 is sure to be right to about 1e-4 of its terms


class Position(NamedTuple):
    """Where a lane stands."""

    theta: Any
    priority: Any  # (m,); inf for a column that must be in the set, and at least 1 for one that is expected to enter


class Attempt(NamedTuple):
    """A lane's fits at a span of lams, on its working set."""

    solution: Solution  # theta has only the set's columns
    eta: Array
    chosen: Any  # the set's columns; one past the last is only filling


def _pull(penalty: Penalty, gradient: Array) -> Array:
    """How hard (m,) each column is pulled from 0 in a direction that its limits allow, over any leading axes."""
    pull = jnp.maximum(jnp.where(penalty.lower < 0, gradient, 0), jnp.where(penalty.upper > 0, -gradient, 0))
    if penalty.groups is not None:
        slopes = penalty.slopes(1)
        pull = slopes * penalty.norms(pull / jnp.where(slopes > 0, slopes, jnp.inf))
    return reduce(jnp.maximum, pull.reshape(-1, pull.shape[-1]))


def _priority(penalty: Penalty, used: Array, urge: Array) -> Array:
    """The priorities (m,), given which columns are ``used`` and each one's expected `_pull` over lam."""
    slopes = penalty.slopes(1)
    required = used | ((slopes == 0) & ~penalty.pinned) | (jnp.arange(len(used)) == 0)
    priority = jnp.where(required, jnp.inf, jnp.nan_to_num(urge / slopes)).astype(jnp.float32)
    if penalty.groups is None:
        return priority
    return jnp.zeros_like(priority).at[penalty.groups].max(priority)[penalty.groups]


def _used(theta: Array) -> Array:
    return (theta != 0).reshape(-1, theta.shape[-1]).any(0)


def spread(length: int, chosen: Array, values: Array) -> Array:
    """The ``values`` (..., size) of the ``chosen`` columns, among zeros (..., length)."""
    return jnp.zeros((*values.shape[:-1], length), values.dtype).at[..., chosen].set(values, mode="drop")


@jax.jit
def begin(rows: Rows, lanes: Lane, lam: Array) -> Position:
    """Where every lane stands at its start, to reach ``lam``."""

    def of_lane(lane: Lane) -> Position:
        pull = _pull(lane.penalty, rows._replace(weights=lane.data).gradient(lane.start))
        return Position(lane.start, _priority(lane.penalty, _used(lane.start), pull / lam))

    return jax.vmap(of_lane)(lanes)


@jax.jit
def review(rows: Rows, lanes: Lane, attempt: Attempt, lams: Array, tol: Array) -> tuple[Attempt, Array]:
    """An attempt certified on all columns, where one left out may call for another; and its gradients (F, L, ...)."""

    def by_row(weights: Array, eta: Array) -> tuple[Array, Array]:
        own = rows._replace(weights=weights)
        return jax.vmap(own.slopes)(eta), jax.vmap(own.own_curvatures)(eta).reshape(len(eta), -1).sum(1)

    def missed(penalty: Penalty, inside: Array, point: Point, doubt: Array, theta: Array, lam: Array) -> Array:
        excess = jnp.where(inside | penalty.pinned, 0, _pull(penalty, point.gradient) + doubt - penalty.slopes(lam))
        l1 = penalty.slopes(1)  # the strictest column's yardstick serves for all, which saves passes over them
        strictest = Penalty(penalty.lower[:1], penalty.upper[:1], jnp.min(l1, keepdims=True, where=l1 > 0, initial=1))
        return excess.max() / yardstick(point, strictest, jnp.abs(theta).sum(), lam, tol)[0]

    solution, (slopes, curvature) = attempt.solution, jax.vmap(by_row)(lanes.data, attempt.eta)
    terms = jnp.abs(slopes).reshape(*curvature.shape, -1).sum(-1)
    gradients, doubts = _pulled(rows, slopes, terms)
    inside = jax.vmap(partial(spread, len(rows.columns)))(attempt.chosen, attempt.chosen >= 0)
    points, of_lane = Point(curvature, gradients, terms, curvature), jax.vmap(missed, (None, None, 0, 0, 0, 0))
    kkt = jax.vmap(of_lane, (0, 0, 0, 0, 0, None))(lanes.penalty, inside, points, doubts, solution.theta, lams)
    status = jnp.where((solution.status == Status.OK) & ~(kkt <= tol), int(Status.TOO_MANY_ACTIVE), solution.status)
    return attempt._replace(solution=Solution(solution.theta, status, jnp.maximum(solution.kkt, kkt))), gradients


def _pulled(rows: Rows, slopes: Array, terms: Array) -> tuple[Array, Array]:
    """The gradients (F, L, ...) of ``slopes``, and the most (F, L) by which `coarsened` columns can have moved them."""
    n, coarse = len(rows.weights), isinstance(rows.columns, Array) and rows.columns.dtype != slopes.dtype
    if not coarse:
        return rows.pulled(slopes.reshape(-1, n)).reshape(*slopes.shape[:-1], -1), jnp.zeros_like(terms)
    size = terms[..., None] + jnp.finfo(terms.dtype).tiny
    gradients = rows.pulled((slopes / size).astype(jnp.float32).reshape(-1, n)).reshape(*terms.shape, -1) * size
    # The worst case of n + 2 roundings, by Cauchy-Schwarz, as each column's weighted mean square is 1.
    norms = jnp.sqrt(jnp.sum(jnp.where(rows.weights > 0, (slopes / size) ** 2 / rows.weights, 0), axis=-1))
    return gradients, 0.501 * jnp.finfo(jnp.float32).eps * (n + 2) * norms * terms


def coarsened(rows: Rows, penalty: Penalty) -> Rows:
    """The rows with float32 columns, where that halves the cost of a `review` and leaves it little doubt."""
    (m, n), columns, weights = rows.columns.shape, local(rows.columns), fetched(rows.weights)
    is_plain = isinstance(columns, np.ndarray) and not rows.likelihood.eta_shape and penalty.groups is None
    # A row of next to no weight may hold values that would overflow.
    if not is_plain or weights.dtype != np.float64 or n > min(m // 2, FEW_ROWS) or weights[weights > 0].min() < 1e-30:
        return rows
    coarse = aligned((m, n), np.dtype(np.float32))
    coarse[:] = columns
    return rows._replace(columns=jax.device_put(coarse))


def _stand(position: Position, attempt: Attempt, place: int) -> tuple[Array, Array]:
    """Which of an attempt's fits (L,) were solved on the set, and the one at ``place`` or else the old position."""
    solution = attempt.solution
    solved = (solution.status == Status.OK) | (solution.status == Status.TOO_MANY_ACTIVE)
    theta = spread(len(position.priority), attempt.chosen, solution.theta[place])
    return solved, jnp.where(solved[place], theta, position.theta)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def onward(penalty: Penalty, position: Position, attempt: Attempt, gradients: Array, span: Array) -> Position:
    """Where to stand to reach ``span[-1]``. Between knots the gradient is linear in lam."""
    (solved, theta), first, last, ahead = _stand(position, attempt, -1), span[0], span[-2], span[-1]
    reach = jnp.where(last < first, jnp.minimum((last - ahead) / (first - last), 2), 0)
    expected = gradients[-1] + jnp.where(solved[0], reach * (gradients[-1] - gradients[0]), 0)
    urge = jnp.maximum(_pull(penalty, expected) / ahead, _pull(penalty, gradients[-1]) / last)
    return Position(theta, _priority(penalty, _used(theta), jnp.where(solved[-1], urge, 0)))


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def again(penalty: Penalty, position: Position, attempt: Attempt, gradients: Array, span: Array) -> Position:
    """Where to stand for another attempt at ``span[:-1]``."""
    (solved, theta), short = _stand(position, attempt, 0), attempt.solution.status == Status.TOO_MANY_ACTIVE
    used = spread(len(position.priority), attempt.chosen, jax.vmap(_used)(attempt.solution.theta))
    urges = jax.vmap(partial(_pull, penalty))(gradients) / span[:-1, None]
    priorities = jax.vmap(partial(_priority, penalty))(
        jnp.where(solved[:, None], used, _used(theta)), jnp.where(solved[:, None], urges, 0)
    )
    # Smaller lams, which may not fit in the set at all, must not crowd out the first that fell short.
    return Position(
        theta, jnp.where((jnp.cumsum(short) > short)[:, None], jnp.minimum(priorities, 1), priorities).max(0)
    )
