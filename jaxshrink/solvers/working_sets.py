"""Sparse fits on many columns: solve on the likely ones, then check all columns of all lanes in one product."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink import progress
from jaxshrink.arrays import fetched
from jaxshrink.errors import Status
from jaxshrink.solvers.batching import each
from jaxshrink.solvers.certificate import Settings, Solution, violations, with_prior
from jaxshrink.solvers.designs import SparseColumns
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.matrix_free import MatrixFree
from jaxshrink.solvers.newton import walk
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane

SPAN = 5  # lams solved on one working set
SIZES = 192, 384, 512, 768, 1024, 1536, 2048, 3072  # few, as each is compiled anew
SPARSE_SIZES = 2**11, 2**15, 2**18  # idle room in a sparse set costs little, as it is left empty
ATTEMPTS = 50  # at one span of lams, on a set of fixed size


class _Position(NamedTuple):
    """Where a lane stands."""

    theta: Array
    priority: Array  # (m,); inf for a column that must be in the set, and at least 1 for one that is expected to enter


def _priority(penalty: Penalty, theta: Array, gradient: Array, lam: Array) -> Array:
    """The priorities (m,) at ``lam``, from expected values of ``theta`` and the gradient with any leading axes."""
    pull = jnp.abs(penalty.steepest(jnp.zeros_like(gradient), gradient, jnp.zeros_like(lam)))
    slopes, m = penalty.slopes(lam), theta.shape[-1]
    required = (theta != 0).reshape(-1, m).any(0) | ((slopes == 0) & ~penalty.pinned) | (jnp.arange(m) == 0)
    return jnp.where(required, jnp.inf, jnp.nan_to_num(pull / slopes).reshape(-1, m).max(0))


@jax.jit
def _begin(rows: Rows, lanes: Lane, lam: Array) -> _Position:
    def begin(lane: Lane) -> _Position:
        gradient = rows._replace(weights=lane.data).gradient(lane.start)
        return _Position(lane.start, _priority(lane.penalty, lane.start, gradient, lam))

    return jax.vmap(begin)(lanes)


def _likeliest(priority: Array, size: int) -> Array:
    return lax.top_k(priority.astype(jnp.float32), size)[1]  # ties go to the lower index, so the intercept is first


def _solve_on_set(
    own: tuple[Lane, _Position], rows: Rows, lams: Array, settings: Settings
) -> tuple[Solution, Array, Array]:
    """One lane's fits at ``lams`` on its working set, their linear predictors, and which columns the set holds."""
    (lane, (theta, priority)), size = own, settings.max_active
    assert size is not None
    chosen, subset = _likeliest(priority, size), rows._replace(weights=lane.data)
    penalty, idle = lane.penalty.take(chosen), priority[chosen] < 0
    if isinstance(rows.columns, SparseColumns):  # these have been picked already
        penalty = replace(penalty, lower=jnp.where(idle, 0, penalty.lower), upper=jnp.where(idle, 0, penalty.upper))
        solution = walk(subset, penalty, lams, theta[..., chosen], settings, MatrixFree)
    else:
        subset = subset.take(chosen)
        solution = walk(subset.condensed(), penalty, lams, theta[..., chosen], settings)
    spread = jnp.zeros((len(lams), *theta.shape), theta.dtype).at[..., chosen].set(solution.theta, unique_indices=True)
    inside = jnp.zeros(len(priority), bool).at[chosen].set(~idle, unique_indices=True)
    return solution._replace(theta=spread), subset.eta(solution.theta), inside


@jax.jit
def _review(
    rows: Rows, lanes: Lane, position: _Position, attempt: tuple[Solution, Array, Array], lams: Array, tol: Array
) -> tuple[Solution, _Position, Array]:
    """Certify an attempt at ``lams[:-1]`` on all columns. Returns it, the next position, and whether to go on.

    The next position is for another attempt if any lane left out a violator, and otherwise for reaching ``lams[-1]``.
    """
    lams, ahead = lams[:-1], lams[-1]

    def check(lane: Lane, theta: Array, eta: Array, lam: Array) -> tuple[Array, Array]:
        point = with_prior(rows._replace(weights=lane.data).at_eta(eta), lane.penalty, theta, lam)
        breach = violations(point, lane.penalty, theta, lam, tol)
        return point.gradient, breach.reshape(-1, theta.shape[-1]).max(0)

    solution, eta, inside = attempt
    gradient, breach = jax.vmap(jax.vmap(check, (None, 0, 0, 0)), (0, 0, 0, None))(lanes, solution.theta, eta, lams)
    solved = solution.status == Status.OK
    missed = jnp.where(inside[:, None], 0, breach).max(-1)
    short = solved & (missed > tol)
    done = ~short.any()

    def advance(
        penalty: Penalty, position: _Position, theta: Array, gradient: Array, solved: Array, short: Array
    ) -> _Position:
        sound = solved.reshape(-1, *[1] * position.theta.ndim)
        theta, gradient = jnp.where(sound, theta, position.theta), jnp.where(sound, gradient, 0)
        retry = jax.vmap(partial(_priority, penalty))(theta, gradient, lams)
        # Smaller lams, which may not fit in the set at all, must not crowd out the first that fell short.
        retry = jnp.where((jnp.cumsum(short) > short)[:, None], jnp.minimum(retry, 1), retry).max(0)
        # Between knots the gradient is linear in lam.
        reach = jnp.where(lams[-1] < lams[0], jnp.minimum((lams[-1] - ahead) / (lams[0] - lams[-1]), 2), 0)
        expected = gradient[-1] + reach * (gradient[-1] - gradient[0])
        expected = jnp.where(reach > 0, expected, gradient[-1])
        onward = _priority(penalty, theta[-1], jnp.stack([expected, gradient[-1] * ahead / lams[-1]]), ahead)
        return _Position(jnp.where(done, theta[-1], theta[0]), jnp.where(done, onward, retry))

    position = jax.vmap(advance)(lanes.penalty, position, solution.theta, gradient, solved, short)
    status = jnp.where(short, int(Status.TOO_MANY_ACTIVE), solution.status)
    return Solution(solution.theta, status, jnp.maximum(solution.kkt, missed)), position, done


def _attempt(
    rows: Rows, lanes: Lane, position: _Position, lams: Array, settings: Settings
) -> tuple[Solution, _Position, Array]:
    source = rows
    if isinstance(rows.columns, SparseColumns):  # there is one lane, and compiled code cannot pick its columns
        priority = np.asarray(position.priority[0], np.float32)
        chosen = np.argsort(-priority, kind="stable")[: settings.max_active]
        source = rows.take(np.where(priority[chosen] < 0, 0, chosen))
    attempt = each(_solve_on_set, (lanes, position), source, lams[:-1], settings, side_by_side=settings.side_by_side)
    return _review(rows, lanes, position, attempt, lams, settings.tol)


def _spans(lams: Array) -> Array:
    """``lams`` in rows of `SPAN`, each followed by the last lam of the next row."""
    span = min(SPAN, len(lams))
    index = np.arange(0, len(lams), span)[:, None] + np.append(np.arange(span), 2 * span - 1)
    return lams[np.minimum(index, len(lams) - 1)]


def solve_growing(rows: Rows, lanes: Lane, lams: Array, settings: Settings, largest: int) -> Solution:
    """The fits (F, L, ...) of one response, on sets that grow with the active set up to ``largest`` columns."""
    spans, size = _spans(np.asarray(lams)), 0  # type: ignore[arg-type]
    position, solutions = _begin(rows, lanes, spans[0, -2]), []
    is_sparse = isinstance(rows.columns, SparseColumns)
    sizes = SPARSE_SIZES if is_sparse else SIZES
    for span in progress.shown(spans, "lams"):
        for attempt in range(ATTEMPTS):
            priority = np.asarray(position.priority)
            required, likely = np.isinf(priority).sum(1), (priority >= 1).sum(1)
            wanted = np.minimum(likely, 1.25 * required + 64).max() * (1 + attempt / 8)
            if is_sparse:
                priority = np.where(priority > 0.85, priority, -1)
                position, wanted = position._replace(priority=priority), np.sum(priority > 0)
            size = min([largest, *(roomy for roomy in sizes if roomy >= max(size, wanted))])
            solution, position, done = _attempt(rows, lanes, position, span, replace(settings, max_active=size))
            if done or required.max() >= largest:
                break
        solutions.append(fetched(solution))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, : len(lams)], *solutions)


def solve_fixed(rows: Rows, lanes: Lane, lams: Array, settings: Settings, size: int) -> Solution:
    """The same under a transformation, where the sets have a fixed ``size``."""
    settings = replace(settings, max_active=size)

    def solve_span(position: _Position, span: Array) -> tuple[_Position, Solution]:
        def unfinished(state: tuple[Solution, _Position, Array, Array]) -> Array:
            _, position, done, count = state
            has_room = jnp.isinf(position.priority).sum(1).max() < size
            return (count == 0) | (~done & has_room & (count < ATTEMPTS))

        def again(state: tuple[Solution, _Position, Array, Array]) -> tuple[Solution, _Position, Array, Array]:
            return *_attempt(rows, lanes, state[1], span, settings), state[3] + 1

        shape = len(lanes.start), len(span) - 1
        theta = jnp.zeros(shape + lanes.start.shape[1:], lams.dtype)
        blank = Solution(theta, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, lams.dtype))
        solution, position, _, _ = lax.while_loop(unfinished, again, (blank, position, jnp.array(False), jnp.int32(0)))
        return position, solution

    spans = _spans(lams)
    solutions = lax.scan(solve_span, _begin(rows, lanes, spans[0, -2]), spans)[1]
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, : len(lams)], solutions)
