"""Sparse fits on many columns: solve on the likely ones, then check all columns of all lanes in one product."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink import progress
from jaxshrink.arrays import fetched, local, stacked, unstacked
from jaxshrink.errors import Status
from jaxshrink.solvers import hasty, screening
from jaxshrink.solvers.batching import each, on_threads, piecemeal
from jaxshrink.solvers.certificate import Settings, Solution
from jaxshrink.solvers.designs import SparseColumns
from jaxshrink.solvers.factored import Factored
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.matrix_free import Coarse, MatrixFree
from jaxshrink.solvers.newton import Model, walk
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.screening import Attempt, Position
from jaxshrink.solvers.task import Lane

SPAN = 5  # lams solved on one working set
SIZES = 256, 384, 512, 768, 1024, 1536, 2048, 3072  # few, as each is compiled anew
MODEST = 768  # sets up to this size are padded to it for their review, and all others to the largest
GROUP_SIZES = 2**9, 2**11, 2**13, 2**15, 2**17
SPARSE_SIZES = 2**13, 2**15, 2**18  # idle room in a sparse set costs little, as it is left empty
SPARSE_SPARE = 2**11  # room for the columns that may enter, in the one further size that the rows suggest
FEW_WITH_CLASSES = 700  # parameters past which a tableau, most of it idle, costs more than conjugate gradients
MARGIN = 0.3  # a set takes the columns that would enter if lam fell by this much more of a span
ATTEMPTS = 50  # at one span of lams, on a set of fixed size
COARSE_ATTEMPTS = 3  # after which a set that still falls short may only be in doubt


def solve_growing(rows: Rows, lanes: Lane, lams: Any, settings: Settings, largest: int) -> Solution:
    """The fits (F, L, ...) of one response, on sets that grow with the active set up to ``largest`` columns.

    They come on the columns that are `Solution.used`.
    """
    (m, n), n_lanes, verdicts, fits = rows.columns.shape, len(lanes.start), [], []
    spans = _spans(np.asarray(lams), SPAN * (1 + (n <= SIZES[0])))  # with so few rows, a set has room to spare
    exact, together = jax.tree.map(jnp.asarray, (rows, lanes))
    coarse = screening.coarsened(exact, lanes.penalty) if len(spans) > 2 else exact
    position = fetched(screening.begin(exact, together, spans[0, -2]))
    size = min(n, SIZES[1] // math.prod(rows.likelihood.eta_shape))  # most paths keep it, and so are compiled once
    side_by_side = settings.side_by_side and n_lanes > 1 and _method(rows, lanes.penalty) is Factored
    rows = rows._replace(columns=local(rows.columns))
    attempts, legacies = dict[int, Attempt](), dict[int, hasty.Legacy | None]()

    def attempt_alone(sets: list[tuple[Lane, np.ndarray]], lams: Array, lane: int) -> None:
        attempts[lane], legacies[lane] = _solve_on_visible_set(*sets[lane], rows, lams, settings, legacies.get(lane))

    for place, span in enumerate(progress.shown(spans, "lams")):
        fall, short = 1 - span[-2] / spans[max(place - 1, 0), -2 if place else 0], np.ones(n_lanes, bool)
        for count in range(ATTEMPTS):
            is_full = np.isinf(position.priority).sum(1).max() >= largest
            position, size = _next_sets(rows, lanes.penalty, position, fall, count, size, largest)
            if side_by_side:
                own = (together, position), exact, span[:-1], replace(settings, max_active=size)
                attempts.update(enumerate(unstacked(each(_solve_on_set, *own, side_by_side=True))))
            else:
                sets = _visible_sets(lanes, position, size)
                list(on_threads(partial(attempt_alone, sets, span[:-1]), np.flatnonzero(short).tolist()))
            room = largest if size > MODEST else min(largest, MODEST)
            attempt = _of_one_size([attempts[lane] for lane in range(n_lanes)], room, m)
            screen = coarse if count < COARSE_ATTEMPTS else exact
            attempt, gradients = screening.review(screen, together, attempt, span[:-1], settings.tol)
            solution = fetched(attempt.solution)
            short = np.any(solution.status == Status.TOO_MANY_ACTIVE, axis=1)
            move = screening.again if short.any() else screening.onward
            position = fetched(move(together.penalty, position, attempt, gradients, span))
            if is_full or not short.any():
                break
            legacies.update(dict.fromkeys(np.flatnonzero(short).tolist()))  # such a set may have strained its tableau
        verdicts.append(solution[1:3])
        fits.append([_non_zero(attempts[lane], m) for lane in range(n_lanes)])
    thetas, used = _assembled(fits, m)
    fields = thetas, *map(np.hstack, zip(*verdicts, strict=True))
    return Solution(*(field[:, : len(lams)] for field in fields))._replace(used=used)


def _non_zero(attempt: Attempt, m: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns that an attempt uses, with the intercept, and its thetas on those."""
    theta = attempt.solution.theta
    kept = ((theta != 0).reshape(-1, theta.shape[-1]).any(0) | (attempt.chosen == 0)) & (attempt.chosen < m)
    return attempt.chosen[kept], theta[..., kept]


def _assembled(fits: list[list[tuple[np.ndarray, np.ndarray]]], m: int) -> tuple[np.ndarray, np.ndarray]:
    """The `_non_zero` fits of each span and lane as thetas (F, L, ...), on the columns (m,) that any of them uses."""
    used = np.bincount(np.concatenate([columns for span in fits for columns, _ in span]), minlength=m) > 0
    places, example = np.cumsum(used) - 1, fits[0][0][1]
    thetas = np.zeros((len(fits[0]), len(fits), *example.shape[:-1], used.sum()), example.dtype)
    for place, span in enumerate(fits):
        for lane, (columns, theta) in enumerate(span):
            thetas[lane, place][..., places[columns]] = theta
    return thetas.reshape(len(thetas), -1, *thetas.shape[3:]), used


def solve_fixed(rows: Rows, lanes: Lane, lams: Array, settings: Settings, size: int) -> Solution:
    """The same under a transformation, where the sets have a fixed ``size``."""
    settings = replace(settings, max_active=size)

    def solve_span(position: Position, span: Array) -> tuple[Position, Solution]:
        def unfinished(state: tuple[Solution, Position, Array, Array]) -> Array:
            _, position, done, count = state
            has_room = jnp.isinf(position.priority).sum(1).max() < size
            return (count == 0) | (~done & has_room & (count < ATTEMPTS))

        def again(state: tuple[Solution, Position, Array, Array]) -> tuple[Solution, Position, Array, Array]:
            attempt = each(
                _solve_on_set, (lanes, state[1]), rows, span[:-1], settings, side_by_side=settings.side_by_side
            )
            attempt, gradients = screening.review(rows, lanes, attempt, span[:-1], settings.tol)
            done = jnp.all(attempt.solution.status != Status.TOO_MANY_ACTIVE)
            outcome = lanes.penalty, state[1], attempt, gradients, span
            position = lax.cond(done, screening.onward, screening.again, *outcome)
            theta = jax.vmap(partial(screening.spread, len(rows.columns)))(attempt.chosen, attempt.solution.theta)
            return attempt.solution._replace(theta=theta), position, done, state[3] + 1

        shape = len(lanes.start), len(span) - 1
        theta = jnp.zeros(shape + lanes.start.shape[1:], lams.dtype)
        blank = Solution(theta, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, lams.dtype))
        solution, position, _, _ = lax.while_loop(unfinished, again, (blank, position, jnp.array(False), jnp.int32(0)))
        return position, solution

    spans = _spans(lams, SPAN)
    solutions = lax.scan(solve_span, screening.begin(rows, lanes, spans[0, -2]), spans)[1]
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, : len(lams)], solutions)


def _spans(lams: Any, span: int) -> Any:
    """``lams`` in rows of ``span``, each followed by the last lam of the next row."""
    span = min(span, len(lams))
    index = np.arange(0, len(lams), span)[:, None] + np.append(np.arange(span), 2 * span - 1)
    return lams[np.minimum(index, len(lams) - 1)]


def _next_sets(
    rows: Rows, penalty: Penalty, position: Position, fall: float, count: int, least: int, largest: int
) -> tuple[Position, int]:
    """The lanes' positions with a priority of -1 for the columns to leave out, and the size that their sets need.

    Lam is to ``fall`` by that share, and ``count`` attempts at that have fallen short.
    """
    priority, groups = position.priority, penalty.groups
    if isinstance(rows.columns, SparseColumns):
        priority = np.where(priority > 1 - MARGIN * (1 + count) * fall, priority, -1)
        ample = len(rows.weights) + SPARSE_SPARE  # a lasso uses no more columns than there are rows
        # Beside the rows, a set that is only a little smaller would not save what it takes to compile.
        sizes = [ample, *(size for size in SPARSE_SIZES if not ample / 4 < size < ample)]
        wanted = np.sum(priority > 0, axis=1).max()
    else:
        sizes, spare = (list(SIZES), 64) if groups is None else (list(GROUP_SIZES), 64 + np.bincount(groups[0]).max())
        wanted = np.minimum((priority >= 1).sum(1), 1.25 * np.isinf(priority).sum(1) + spare).max() * (1 + count / 8)
        priority = np.where(priority > 1 - MARGIN * (1 + count) * fall, priority, -1) if fall > 0 else priority
    size = min([largest, *(roomy for roomy in sizes if roomy >= least and roomy >= wanted)])
    if groups is not None and size < largest:  # a group is in the set whole, or not at all
        priority = np.where(priority > -np.partition(-priority, size)[:, size, None], priority, -1)
    return position._replace(priority=priority), size


def _of_one_size(attempts: list[Attempt], size: int, past: int) -> Attempt:
    """All lanes' attempts on sets of one ``size``, so that what follows them is seldom compiled."""
    first = attempts[0].solution.theta
    thetas = np.zeros((len(attempts), *first.shape[:-1], size), first.dtype)
    chosen = np.full((len(attempts), size), past)
    for lane, own in enumerate(attempts):
        thetas[lane, ..., : len(own.chosen)], chosen[lane, : len(own.chosen)] = own.solution.theta, own.chosen
    status, kkt, eta = stacked([(own.solution.status, own.solution.kkt, own.eta) for own in attempts])
    return Attempt(Solution(thetas, status, kkt), eta, chosen)


def _solve_on_set(own: tuple[Lane, Position], rows: Rows, lams: Array, settings: Settings) -> Attempt:
    """One lane's attempt, on the ``settings.max_active`` columns of the highest priority."""
    lane, (theta, priority) = own
    assert settings.max_active is not None
    chosen = lax.top_k(priority, settings.max_active)[1]  # ties go to the lower index, so the intercept leads
    subset = rows._replace(weights=lane.data).take(chosen)
    penalty = lane.penalty.take(chosen)
    solution, eta = _walk(subset, penalty, lams, theta[..., chosen], settings, _method(subset, penalty))
    return Attempt(solution, eta, chosen)


def _visible_sets(lanes: Lane, position: Position, size: int) -> list[tuple[Lane, np.ndarray]]:
    """Each lane on the columns of the highest priority, and their names (size,).

    A column of negative priority is only filling. It comes last, is pinned, and has a name past all others.
    """
    theta, priority = position
    lane, m = np.arange(len(priority))[:, None], priority.shape[1]
    rest = 1 + np.argpartition(-priority[:, 1:], size - 2)[:, : size - 1]
    keys = np.sort(rest + m * (priority[lane, rest] < 0))
    is_idle, chosen = np.divmod(np.insert(keys, 0, 0, axis=1), m)
    penalty, start = lanes.penalty.take((lane, chosen)), np.moveaxis(theta[lane, ..., chosen], 1, -1)
    limits: Any = {name: np.where(is_idle, 0, getattr(penalty, name)) for name in ("lower", "upper")}
    return unstacked((Lane(lanes.data, replace(penalty, **limits), start), np.where(is_idle, m, chosen)))


def _solve_on_visible_set(
    lane: Lane, names: np.ndarray, rows: Rows, lams: Array, settings: Settings, legacy: hasty.Legacy | None
) -> tuple[Attempt, hasty.Legacy | None]:
    """An attempt on one of the `_visible_sets`, by the quickest way."""
    rows, penalty = rows._replace(weights=lane.data), lane.penalty
    problem = penalty, lams, lane.start, settings
    is_held = not penalty.unpenalized(lams[-1])[1:].any()  # so that every fit exists, and is well enough determined
    if is_held and hasty.suits(rows, penalty, lams) and (outcome := hasty.walk(rows, *problem, names, legacy)):
        return Attempt(*outcome[:2], names), outcome[2]
    subset = rows.take(names % len(rows.columns))  # the intercept's column, which is empty if sparse, is the filling
    solution, eta = fetched(_walk(subset, *problem, _method(subset, penalty, Coarse if is_held else MatrixFree)))
    return Attempt(solution, eta, names), None


def _method(rows: Rows, penalty: Penalty, by_products: type[MatrixFree] = MatrixFree) -> type[Model]:
    has_many_classes = any(classes * len(rows.columns) > FEW_WITH_CLASSES for classes in rows.likelihood.eta_shape)
    is_matrix_free = isinstance(rows.columns, SparseColumns) or penalty.groups is not None or has_many_classes
    return by_products if is_matrix_free else Factored


@partial(jax.jit, static_argnums=5)
def _walk(
    rows: Rows, penalty: Penalty, lams: Array, start: Array, settings: Settings, method: type[Model]
) -> tuple[Solution, Array]:
    loss = rows.condensed() if method is Factored else rows
    solution = piecemeal(partial(walk, loss, penalty, lams, start, settings, method), settings.side_by_side)
    return solution, rows.eta(solution.theta)
