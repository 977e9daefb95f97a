"""Sparse fits on many columns: solve on the likely ones, then check all columns of all lanes in one product."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink import progress
from jaxshrink.arrays import aligned, fetched, local, stacked, unstacked
from jaxshrink.errors import Status
from jaxshrink.solvers import hasty
from jaxshrink.solvers.batching import each, on_threads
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
FEW_ROWS = 2048  # up to which a sum in float32 is sure to be right to 1e-4 of its terms
ATTEMPTS = 50  # at one span of lams, on a set of fixed size


class _Position(NamedTuple):
    """Where a lane stands."""

    theta: Array
    priority: Array  # (m,); inf for a column that must be in the set, and at least 1 for one that is expected to enter


class _Attempt(NamedTuple):
    """A lane's fits at a span of lams, on its working set."""

    solution: Solution  # theta has only the set's columns
    eta: Array
    chosen: Array  # the set's columns; one past the last is only filling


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


def _is_matrix_free(rows: Rows, penalty: Penalty) -> bool:
    return isinstance(rows.columns, SparseColumns) or penalty.groups is not None


def _solve_on_set(own: tuple[Lane, _Position], rows: Rows, lams: Array, settings: Settings) -> _Attempt:
    """One lane's attempt, on the columns of the highest priority. Ties go to the lower index, so the intercept leads."""
    lane, (theta, priority) = own
    assert settings.max_active is not None
    chosen = lax.top_k(priority, settings.max_active)[1]
    subset = rows._replace(weights=lane.data).take(chosen)
    return _Attempt(*_walk(subset, lane.penalty.take(chosen), lams, theta[..., chosen], settings), chosen)


def _solve_on_visible_set(
    rows: Rows, lams: Array, size: int, settings: Settings, own: tuple[Lane, _Position, hasty.Legacy | None]
) -> tuple[_Attempt, hasty.Legacy | None]:
    """The same by the quickest way, in which a column of negative priority is only filling."""
    lane, (theta, priority), legacy = own
    rest = 1 + np.argpartition(-priority[1:], size - 2)[: size - 1]
    chosen = np.append(0, rest[np.lexsort((rest, priority[rest] < 0))])
    idle, penalty = priority[chosen] < 0, lane.penalty.take(chosen)
    limits: Any = {name: np.where(idle, 0, getattr(penalty, name)) for name in ("lower", "upper")}
    # The intercept's column stands in for the filling, as a sparse one is empty.
    subset = rows._replace(weights=lane.data, columns=local(rows.columns)).take(chosen * ~idle)
    problem = subset, replace(penalty, **limits), lams, theta[..., chosen], settings
    names = np.where(idle, len(priority), chosen)
    if hasty.suits(*problem[:3]) and (outcome := hasty.walk(*problem, names, legacy)):
        return _Attempt(outcome[0], subset.eta(outcome[0].theta), names), outcome[1]
    return fetched(_Attempt(*_walk(*problem), names)), None


@jax.jit
def _walk(rows: Rows, penalty: Penalty, lams: Array, start: Array, settings: Settings) -> tuple[Solution, Array]:
    if _is_matrix_free(rows, penalty):
        solution = walk(rows, penalty, lams, start, settings, MatrixFree)
    else:
        solution = walk(rows.condensed(), penalty, lams, start, settings)
    return solution, rows.eta(solution.theta)


@jax.jit
def _review(rows: Rows, lanes: Lane, attempt: _Attempt, lams: Array, tol: Array) -> tuple[_Attempt, Array]:
    """An attempt certified on all columns, where one left out may call for another; and its gradients (F, L, ...)."""

    def by_row(weights: Array, eta: Array) -> tuple[Array, Array]:
        own = rows._replace(weights=weights)
        return jax.vmap(own.slopes)(eta), jax.vmap(own.at_eta)(eta).curvature

    def missed(penalty: Penalty, inside: Array, point: Point, doubt: Array, theta: Array, lam: Array) -> Array:
        excess = jnp.where(inside | penalty.pinned, 0, _pull(penalty, point.gradient) + doubt - penalty.slopes(lam))
        return jnp.max(excess / yardstick(point, penalty, jnp.abs(theta).sum(), lam, tol))

    solution, (slopes, curvature) = attempt.solution, jax.vmap(by_row)(lanes.data, attempt.eta)
    terms = jnp.abs(slopes).reshape(*curvature.shape, -1).sum(-1)
    gradients, doubts = _pulled(rows, slopes, terms)
    inside = jax.vmap(partial(_spread, len(rows.columns)))(attempt.chosen, attempt.chosen >= 0)
    points, of_lane = Point(curvature, gradients, terms, curvature), jax.vmap(missed, (None, None, 0, 0, 0, 0))
    kkt = jax.vmap(of_lane, (0, 0, 0, 0, 0, None))(lanes.penalty, inside, points, doubts, solution.theta, lams)
    status = jnp.where((solution.status == Status.OK) & ~(kkt <= tol), int(Status.TOO_MANY_ACTIVE), solution.status)
    return attempt._replace(solution=Solution(solution.theta, status, jnp.maximum(solution.kkt, kkt))), gradients


def _pulled(rows: Rows, slopes: Array, terms: Array) -> tuple[Array, Array]:
    """The gradients (F, L, ...) of ``slopes``, and the most (F, L) by which `_coarse` columns can have moved them."""
    n, coarse = len(rows.weights), isinstance(rows.columns, Array) and rows.columns.dtype != slopes.dtype
    if not coarse:
        return rows.pulled(slopes.reshape(-1, n)).reshape(*slopes.shape[:-1], -1), jnp.zeros_like(terms)
    size = terms[..., None] + jnp.finfo(terms.dtype).tiny
    gradients = rows.pulled((slopes / size).astype(jnp.float32).reshape(-1, n)).reshape(*terms.shape, -1) * size
    # The worst case of n + 2 roundings, by Cauchy-Schwarz, as each column's weighted mean square is 1.
    spread = jnp.sqrt(jnp.sum(jnp.where(rows.weights > 0, (slopes / size) ** 2 / rows.weights, 0), axis=-1))
    return gradients, 0.501 * jnp.finfo(jnp.float32).eps * (n + 2) * spread * terms


def _coarse(rows: Rows, penalty: Penalty) -> Rows:
    """The rows with float32 columns, where that halves the cost of a `_review` and leaves it little doubt."""
    columns = local(rows.columns)
    if not isinstance(columns, np.ndarray) or rows.likelihood.eta_shape or penalty.groups is not None:
        return rows
    if not 2 * columns.shape[1] < len(columns) or columns.shape[1] > FEW_ROWS or columns.dtype == np.float32:
        return rows
    coarse = aligned(columns.shape, np.dtype(np.float32))
    coarse[:] = columns
    return rows._replace(columns=coarse)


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


def _spans(lams: Array, span: int) -> Array:
    """``lams`` in rows of ``span``, each followed by the last lam of the next row."""
    span = min(span, len(lams))
    index = np.arange(0, len(lams), span)[:, None] + np.append(np.arange(span), 2 * span - 1)
    return lams[np.minimum(index, len(lams) - 1)]


def _widened(attempts: list[_Attempt], size: int, past: int) -> _Attempt:
    """All lanes' attempts on sets of one ``size``, so that what follows them is compiled once."""
    first = attempts[0].solution.theta
    thetas, chosen = (
        np.zeros((len(attempts), *first.shape[:-1], size), first.dtype),
        np.full((len(attempts), size), past),
    )
    for lane, own in enumerate(attempts):
        thetas[lane, ..., : len(own.chosen)], chosen[lane, : len(own.chosen)] = own.solution.theta, own.chosen
    status, kkt, eta = stacked([(own.solution.status, own.solution.kkt, own.eta) for own in attempts])
    return _Attempt(Solution(thetas, status, kkt), eta, chosen)


def _next_sets(
    rows: Rows, penalty: Penalty, priority: Any, fall: float, count: int, sizes: list[int]
) -> tuple[Any, int]:
    """The ``priority`` (F, m) with -1 for the columns to leave out, and the least of ``sizes`` that will do.

    Lam is to ``fall`` by that share, and ``count`` attempts have been too mean.
    """
    is_sparse, groups = isinstance(rows.columns, SparseColumns), penalty.groups
    spare = 64 if groups is None else 64 + np.bincount(groups[0]).max()
    wanted = np.minimum((priority >= 1).sum(1), 1.25 * np.isinf(priority).sum(1) + spare).max() * (1 + count / 8)
    if is_sparse or fall > 0:
        priority = np.where(priority > 1 - MARGIN * (1 + count) * fall, priority, -1)
    if is_sparse:
        wanted = np.sum(priority > 0, axis=1).max()
    size = next((size for size in sizes if size >= wanted), sizes[-1])
    if groups is not None and size < sizes[-1]:  # a group is in the set whole, or not at all
        priority = np.where(priority > -np.partition(-priority, size)[:, size, None], priority, -1)
    return priority, size


def solve_growing(rows: Rows, lanes: Lane, lams: Array, settings: Settings, largest: int) -> Solution:
    """The fits (F, L, ...) of one response, on sets that grow with the active set up to ``largest`` columns."""
    (m, n), verdicts = rows.columns.shape, []
    spans = _spans(np.asarray(lams), SPAN * (1 + (n <= SIZES[0])))  # with so few rows, a set has room to spare
    exact, screen, all_lanes = jax.tree.map(jnp.asarray, (rows, _coarse(rows, lanes.penalty), lanes))
    position = fetched(_begin(exact, all_lanes, spans[0, -2]))
    thetas = np.zeros((len(lanes.start), *spans[:, :-1].shape, *lanes.start.shape[1:]), lanes.start.dtype)
    ladder = (
        SPARSE_SIZES
        if isinstance(rows.columns, SparseColumns)
        else SIZES
        if lanes.penalty.groups is None
        else GROUP_SIZES
    )
    sizes = [*(size for size in ladder if size < largest), largest]
    side_by_side = settings.side_by_side and len(thetas) > 1 and not _is_matrix_free(rows, lanes.penalty)
    apart, legacies = unstacked(lanes), [None] * len(thetas)
    for place, span in enumerate(progress.shown(spans, "lams")):
        earlier, todo, attempts = spans[max(place - 1, 0), -2 if place else 0], range(len(thetas)), {}
        for count in range(ATTEMPTS):
            is_full = np.isinf(position.priority).sum(1).max() >= largest
            priority, size = _next_sets(rows, lanes.penalty, position.priority, 1 - span[-2] / earlier, count, sizes)
            position, sizes = position._replace(priority=priority), sizes[sizes.index(size) :]
            if side_by_side:
                own = (all_lanes, position), exact, span[:-1], replace(settings, max_active=size)
                attempts = dict(enumerate(unstacked(each(_solve_on_set, *own, side_by_side=True))))
            else:
                owns = [(apart[lane], _Position(position.theta[lane], priority[lane]), legacies[lane]) for lane in todo]
                outcomes = on_threads(partial(_solve_on_visible_set, rows, span[:-1], size, settings), owns)
                for lane, outcome in zip(todo, outcomes, strict=True):
                    attempts[lane], legacies[lane] = outcome
            # Sets that keep falling short may only be in doubt.
            attempt, gradients = _review(
                screen if count < 3 else exact,
                all_lanes,
                _widened(list(attempts.values()), largest, m),
                span[:-1],
                settings.tol,
            )
            solution = fetched(attempt.solution)
            short = np.any(solution.status == Status.TOO_MANY_ACTIVE, axis=1)
            position = fetched(
                (_again if short.any() else _onward)(all_lanes.penalty, position, attempt, gradients, span)
            )
            if is_full or not short.any():
                break
            todo = np.flatnonzero(short)
        for lane, own in attempts.items():
            thetas[lane, place][..., own.chosen[own.chosen < m]] = own.solution.theta[..., own.chosen < m]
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
            attempt, gradients = _review(rows, lanes, attempt, span[:-1], settings.tol)
            done = jnp.all(attempt.solution.status != Status.TOO_MANY_ACTIVE)
            position = lax.cond(done, _onward, _again, lanes.penalty, state[1], attempt, gradients, span)
            theta = jax.vmap(partial(_spread, len(rows.columns)))(attempt.chosen, attempt.solution.theta)
            return attempt.solution._replace(theta=theta), position, done, state[3] + 1

        shape = len(lanes.start), len(span) - 1
        theta = jnp.zeros(shape + lanes.start.shape[1:], lams.dtype)
        blank = Solution(theta, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, lams.dtype))
        solution, position, _, _ = lax.while_loop(unfinished, again, (blank, position, jnp.array(False), jnp.int32(0)))
        return position, solution

    spans = _spans(lams, SPAN)
    solutions = lax.scan(solve_span, _begin(rows, lanes, spans[0, -2]), spans)[1]
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, : len(lams)], solutions)
