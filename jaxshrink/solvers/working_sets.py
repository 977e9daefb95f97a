"""Sparse fits on many columns: solve on the likely ones, then check all columns of all lanes in one product."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink import progress
from jaxshrink.arrays import fetched, is_traced, local
from jaxshrink.errors import Status
from jaxshrink.solvers import hasty
from jaxshrink.solvers.batching import each
from jaxshrink.solvers.certificate import Settings, Solution, yardstick
from jaxshrink.solvers.designs import SparseColumns
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.matrix_free import MatrixFree
from jaxshrink.solvers.newton import walk
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane

SPAN = 5  # lams solved on one working set
SIZES = 256, 512, 768, 1024, 1536, 2048, 3072  # few, as each is compiled anew
GROUP_SIZES = 2**9, 2**11, 2**13, 2**15, 2**17
SPARSE_SIZES = 2**13, 2**15, 2**18  # idle room in a sparse set costs little, as it is left empty
MARGIN = 0.3  # a set takes the columns that would enter if lam fell by this much more of a span
ATTEMPTS = 50  # at one span of lams, on a set of fixed size


class _Position(NamedTuple):
    """Where a lane stands."""

    theta: Array
    priority: Array  # (m,); inf for a column that must be in the set, and at least 1 for one that is expected to enter


class _Attempt(NamedTuple):
    """A lane's fits at a span of lams, on its working set."""

    solution: Solution  # theta has only the set's columns
    eta: Array
    chosen: Array  # the set's columns; one of negative priority, or past the last, is only filling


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


def _spread(length: int, chosen: Array, values: Array) -> Array:
    return jnp.zeros((*values.shape[:-1], length), values.dtype).at[..., chosen].set(values, mode="drop")


@jax.jit
def _begin(rows: Rows, lanes: Lane, lam: Array) -> _Position:
    def begin(lane: Lane) -> _Position:
        pull = _pull(lane.penalty, rows._replace(weights=lane.data).gradient(lane.start))
        return _Position(lane.start, _priority(lane.penalty, _used(lane.start), pull / lam))

    return jax.vmap(begin)(lanes)


def _likeliest(priority: Array, size: int) -> Array:
    """The intercept, and then the other columns of the highest priority."""
    if is_traced(priority):
        return lax.top_k(priority, size)[1]  # ties go to the lower index
    return np.append(0, 1 + np.sort(np.argpartition(-priority[1:], size - 2)[: size - 1]))  # type: ignore[return-value]


def _is_matrix_free(rows: Rows, penalty: Penalty) -> bool:
    return isinstance(rows.columns, SparseColumns) or penalty.groups is not None


def _solve_on_set(own: tuple[Lane, _Position], rows: Rows, lams: Array, settings: Settings) -> _Attempt:
    (lane, (theta, priority)), size = own, settings.max_active
    assert size is not None
    chosen = taken = _likeliest(priority, size)
    penalty = lane.penalty.take(chosen)
    if not is_traced(priority):
        idle = priority[chosen] < 0
        limits: Any = {name: np.where(idle, 0, getattr(penalty, name)) for name in ("lower", "upper")}
        penalty = replace(penalty, **limits)
        taken = chosen * ~idle  # the intercept's column is empty
    subset = rows._replace(weights=lane.data, columns=local(rows.columns)).take(taken)
    is_plain = not is_traced(own) and hasty.suits(subset, penalty, lams)
    if is_plain and (solution := hasty.walk(subset, penalty, lams, theta[chosen], settings)) is not None:
        return _Attempt(solution, subset.eta(solution.theta), chosen)
    solution, eta = _walk(subset, penalty, lams, theta[..., chosen], settings)
    return _Attempt(solution, eta, chosen)


@jax.jit
def _walk(rows: Rows, penalty: Penalty, lams: Array, start: Array, settings: Settings) -> tuple[Solution, Array]:
    if _is_matrix_free(rows, penalty):
        solution = walk(rows, penalty, lams, start, settings, MatrixFree)
    else:
        solution = walk(rows.condensed(), penalty, lams, start, settings)
    return solution, rows.eta(solution.theta)


@jax.jit
def _review(
    rows: Rows, lanes: Lane, position: _Position, attempt: _Attempt, lams: Array, tol: Array
) -> tuple[_Attempt, Array]:
    """An attempt certified on all columns, where one left out may call for another; and its gradients (F, L, ...)."""

    def by_row(weights: Array, eta: Array) -> tuple[Array, Array]:
        own = rows._replace(weights=weights)
        return jax.vmap(own.slopes)(eta), jax.vmap(own.at_eta)(eta).curvature

    def missed(penalty: Penalty, inside: Array, point: Point, theta: Array, lam: Array) -> Array:
        excess = jnp.where(inside, 0, _pull(penalty, point.gradient) - penalty.slopes(lam))
        return jnp.max(excess / yardstick(point, penalty, jnp.abs(theta).sum(), lam, tol))

    solution, (slopes, curvature) = attempt.solution, jax.vmap(by_row)(lanes.data, attempt.eta)
    gradients = rows.pulled(slopes.reshape(-1, slopes.shape[-1])).reshape(*slopes.shape[:-1], -1)
    points = Point(curvature, gradients, jnp.abs(slopes).reshape(*curvature.shape, -1).sum(-1), curvature)
    inside = (position.priority >= 0) & jax.vmap(partial(_spread, len(rows.columns)))(
        attempt.chosen, attempt.chosen >= 0
    )
    of_lane = jax.vmap(missed, (None, None, 0, 0, 0))
    kkt = jax.vmap(of_lane, (0, 0, 0, 0, None))(lanes.penalty, inside, points, solution.theta, lams)
    status = jnp.where((solution.status == Status.OK) & ~(kkt <= tol), int(Status.TOO_MANY_ACTIVE), solution.status)
    return attempt._replace(solution=Solution(solution.theta, status, jnp.maximum(solution.kkt, kkt))), gradients


def _stand(position: _Position, attempt: _Attempt, place: int) -> tuple[Array, Array]:
    """Which of an attempt's fits (L,) were solved on the set, and the one at ``place`` or else the old position."""
    solution = attempt.solution
    solved = (solution.status == Status.OK) | (solution.status == Status.TOO_MANY_ACTIVE)
    theta = _spread(len(position.priority), attempt.chosen, solution.theta[place])
    return solved, jnp.where(solved[place], theta, position.theta)


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def _onward(penalty: Penalty, position: _Position, attempt: _Attempt, gradients: Array, span: Array) -> _Position:
    """Where to stand to reach ``span[-1]``. Between knots the gradient is linear in lam."""
    (solved, theta), first, last, ahead = _stand(position, attempt, -1), span[0], span[-2], span[-1]
    reach = jnp.where(last < first, jnp.minimum((last - ahead) / (first - last), 2), 0)
    expected = gradients[-1] + jnp.where(solved[0], reach * (gradients[-1] - gradients[0]), 0)
    urge = jnp.maximum(_pull(penalty, expected) / ahead, _pull(penalty, gradients[-1]) / last)
    return _Position(theta, _priority(penalty, _used(theta), jnp.where(solved[-1], urge, 0)))


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, 0, None))
def _again(penalty: Penalty, position: _Position, attempt: _Attempt, gradients: Array, span: Array) -> _Position:
    """Where to stand for another attempt at ``span[:-1]``."""
    (solved, theta), short = _stand(position, attempt, 0), attempt.solution.status == Status.TOO_MANY_ACTIVE
    used = _spread(len(position.priority), attempt.chosen, jax.vmap(_used)(attempt.solution.theta))
    urges = jax.vmap(partial(_pull, penalty))(gradients) / span[:-1, None]
    priorities = jax.vmap(partial(_priority, penalty))(
        jnp.where(solved[:, None], used, _used(theta)), jnp.where(solved[:, None], urges, 0)
    )
    # Smaller lams, which may not fit in the set at all, must not crowd out the first that fell short.
    return _Position(
        theta, jnp.where((jnp.cumsum(short) > short)[:, None], jnp.minimum(priorities, 1), priorities).max(0)
    )


def _spans(lams: Array) -> Array:
    """``lams`` in rows of `SPAN`, each followed by the last lam of the next row."""
    span = min(SPAN, len(lams))
    index = np.arange(0, len(lams), span)[:, None] + np.append(np.arange(span), 2 * span - 1)
    return lams[np.minimum(index, len(lams) - 1)]


def _widened(attempt: _Attempt, size: int, past: int) -> _Attempt:
    """The attempts of all lanes on sets of one ``size``, so that what follows them is compiled once."""

    def padded(values: Array, filling: int) -> Any:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])], constant_values=filling)

    solution = attempt.solution._replace(theta=padded(attempt.solution.theta, 0))
    return _Attempt(solution, attempt.eta, padded(attempt.chosen, past))


def solve_growing(rows: Rows, lanes: Lane, lams: Array, settings: Settings, largest: int) -> Solution:
    """The fits (F, L, ...) of one response, on sets that grow with the active set up to ``largest`` columns."""
    spans, size, on_device = _spans(np.asarray(lams)), 0, jax.tree.map(jnp.asarray, (rows, lanes))  # type: ignore[arg-type]
    position, verdicts = fetched(_begin(*on_device, spans[0, -2])), []
    thetas = np.zeros((len(lanes.start), *spans[:, :-1].shape, *lanes.start.shape[1:]), lanes.start.dtype)
    is_sparse, groups = isinstance(rows.columns, SparseColumns), lanes.penalty.groups
    sizes = SPARSE_SIZES if is_sparse else SIZES if groups is None else GROUP_SIZES
    spare = 64 if groups is None else 64 + np.bincount(groups[0]).max()
    side_by_side = settings.side_by_side and not _is_matrix_free(rows, lanes.penalty)
    for place, span in enumerate(progress.shown(spans, "lams")):
        earlier = spans[max(place - 1, 0), -2 if place else 0]
        for count in range(ATTEMPTS):
            priority = position.priority
            required, likely = np.isinf(priority).sum(1), (priority >= 1).sum(1)
            wanted = np.minimum(likely, 1.25 * required + spare).max() * (1 + count / 8)
            if is_sparse or span[-2] < earlier:
                priority = np.where(priority > 1 - MARGIN * (1 + count) * (1 - span[-2] / earlier), priority, -1)
                position = position._replace(priority=priority)
            if is_sparse:
                wanted = np.sum(priority > 0, axis=1).max()
            size = min([largest, *(roomy for roomy in sizes if roomy >= max(size, wanted))])
            if groups is not None and size < largest:  # a group is in the set whole, or not at all
                first_out = -np.partition(-priority, size)[:, size, None]
                position = position._replace(priority=np.where(priority > first_out, priority, -1))
            own = (lanes, position), rows, span[:-1], replace(settings, max_active=size)
            attempt = each(_solve_on_set, *own, side_by_side=side_by_side, whole=False)
            roomy = _widened(attempt, largest, len(rows.columns))
            roomy, gradients = _review(*on_device, position, roomy, span[:-1], settings.tol)
            solution = fetched(roomy.solution)
            done = Status.TOO_MANY_ACTIVE not in solution.status
            position = fetched((_onward if done else _again)(on_device[1].penalty, position, roomy, gradients, span))
            if done or required.max() >= largest:
                break
        for lane, chosen in enumerate(attempt.chosen):
            thetas[lane, place][..., chosen] = attempt.solution.theta[lane]
        verdicts.append(solution[1:3])
    fields = thetas.reshape(len(thetas), -1, *thetas.shape[3:]), *map(np.hstack, zip(*verdicts, strict=True))
    return Solution(*(field[:, : len(lams)] for field in fields))


def solve_fixed(rows: Rows, lanes: Lane, lams: Array, settings: Settings, size: int) -> Solution:
    """The same under a transformation, where the sets have a fixed ``size``."""
    settings = replace(settings, max_active=size)

    def solve_span(position: _Position, span: Array) -> tuple[_Position, Solution]:
        def unfinished(state: tuple[Solution, _Position, Array, Array]) -> Array:
            _, position, done, count = state
            has_room = jnp.isinf(position.priority).sum(1).max() < size
            return (count == 0) | (~done & has_room & (count < ATTEMPTS))

        def again(state: tuple[Solution, _Position, Array, Array]) -> tuple[Solution, _Position, Array, Array]:
            attempt = each(
                _solve_on_set, (lanes, state[1]), rows, span[:-1], settings, side_by_side=settings.side_by_side
            )
            attempt, gradients = _review(rows, lanes, state[1], attempt, span[:-1], settings.tol)
            done = jnp.all(attempt.solution.status != Status.TOO_MANY_ACTIVE)
            position = lax.cond(done, _onward, _again, lanes.penalty, state[1], attempt, gradients, span)
            theta = jax.vmap(partial(_spread, len(rows.columns)))(attempt.chosen, attempt.solution.theta)
            return attempt.solution._replace(theta=theta), position, done, state[3] + 1

        shape = len(lanes.start), len(span) - 1
        theta = jnp.zeros(shape + lanes.start.shape[1:], lams.dtype)
        blank = Solution(theta, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, lams.dtype))
        solution, position, _, _ = lax.while_loop(unfinished, again, (blank, position, jnp.array(False), jnp.int32(0)))
        return position, solution

    spans = _spans(lams)
    solutions = lax.scan(solve_span, _begin(rows, lanes, spans[0, -2]), spans)[1]
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, : len(lams)], solutions)
