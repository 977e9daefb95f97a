"""Newton's method for neighbouring lams on a working set, with no safeguards: it gives up where `newton` would persist.

Each set is used only briefly, so forming and sweeping its Hessian is the main cost. NumPy does that at the active set's
own size, which takes a third of the work of a fixed size, and leaves little to compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import get_lapack_funcs

from jaxshrink.arrays import fetched
from jaxshrink.solvers import pivoting
from jaxshrink.solvers.certificate import Settings, Solution, violations, with_prior, yardstick
from jaxshrink.solvers.designs import gram
from jaxshrink.solvers.factored import damping_for
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.newton import SLOW
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.updates import Updated

HESSIANS = 3  # at one lam


class _State(NamedTuple):
    tableau: Any
    theta: Array
    point: Point  # of the loss; only the gradient and its terms are kept up
    thetas: Array  # (L, m)
    kkts: Array
    place: Array
    steps: Array  # at this lam
    stale: Array


def suits(rows: Rows, penalty: Penalty, lams: Any) -> bool:
    """Whether the columns are in NumPy, and the prior holds them all so that every fit exists."""
    is_plain = isinstance(rows.columns, np.ndarray) and not rows.likelihood.eta_shape and penalty.groups is None
    return is_plain and len(lams) > 1 and not penalty.unpenalized(lams[-1])[1:].any()


def walk(rows: Rows, penalty: Penalty, lams: Any, start: Any, settings: Settings) -> Solution | None:
    """The fits at descending ``lams`` (L,), all certified, or else None."""
    thetas, kkts = np.zeros((len(lams), len(start)), lams.dtype), np.zeros_like(lams)
    theta, places = start, [0]
    while (place := places[-1]) < len(lams):
        moving = penalty.moving(theta, lams[place])
        order = np.append(0, 1 + np.lexsort((~moving[1:], penalty.pinned[1:])))
        own, prior = rows.take(order), penalty.take(order)
        curvatures = np.asarray(_curvatures(rows._replace(columns=None), theta @ rows.columns))
        hessian = gram(own.columns[: 1 + np.sum(~penalty.pinned[1:])], curvatures)
        tableau = _swept(hessian, prior, lams[place], slice(int(~moving[0]), 1 + moving[1:].sum()))
        if tableau is None or places.count(place) > min(HESSIANS, settings.max_iter):
            return None
        fits = fetched(_advance(own, prior, lams, place, theta[order], tableau, curvatures.sum(), settings))
        back, solved = np.argsort(order), slice(place, int(fits.place))
        theta, thetas[solved], kkts[solved] = fits.theta[back], fits.thetas[solved, back], fits.kkts[solved]
        places.append(solved.stop)
    return Solution(thetas, np.zeros(len(lams), np.int32), kkts)


@jax.jit
def _curvatures(rows: Rows, eta: Array) -> Array:
    return jnp.maximum(rows.curvatures(eta + rows.offset), 0)


def _swept(matrix: np.ndarray, penalty: Penalty, lam: Any, active: slice) -> Any:
    """The tableau, from the loss's Hessian in the first columns; or None if the ``active`` block is singular."""
    m, size, damping = len(matrix), len(penalty.lower), damping_for(penalty, lam)
    diagonal = np.pad(matrix.diagonal(), (0, size - m)) + lam * penalty.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    matrix *= 1 / scale[:m]
    matrix *= 1 / scale[:m, None]
    np.fill_diagonal(matrix, (diagonal > 0)[:m] + damping[:m])
    if active.start < active.stop:
        factor, invert = get_lapack_funcs(("potrf", "trtri"), [matrix])
        root, failed = factor(matrix[active, active].T, lower=True)
        if failed:
            return None
        inverse, rest = invert(root, lower=True, overwrite_c=True)[0], slice(active.stop, None)
        cross = inverse @ matrix[active, rest]
        matrix[active, active], matrix[active, rest] = -(inverse.T @ inverse), inverse.T @ cross
        matrix[rest, active] = matrix[active, rest].T
        matrix[rest, rest] -= cross.T @ cross
    whole, swept = np.eye(size, dtype=matrix.dtype), np.zeros(size, bool)
    whole[:m, :m], swept[active] = matrix, True
    return pivoting.Tableau(whole, swept, scale, damping)  # type: ignore[arg-type]


@jax.jit
def _advance(
    rows: Rows,
    penalty: Penalty,
    lams: Array,
    place: Array,
    start: Array,
    tableau: Any,
    curvature: Array,
    settings: Settings,
) -> _State:
    """Step down ``lams`` from ``place``, for as long as the tableau serves."""
    tol = settings.tol

    def at(theta: Array) -> Point:
        slopes = lax.optimization_barrier(rows.slopes(rows.eta(theta)))
        return Point(curvature, rows.pulled(slopes), jnp.abs(slopes).sum(), curvature)

    def step(state: _State) -> _State:
        theta, lam = state.theta, lams[state.place]
        old = with_prior(state.point, penalty, theta, lam)
        limits = penalty.slopes(lam), penalty.lower, penalty.upper, tol / 8 * yardstick(old, penalty, theta, lam, tol)
        tableau, trial = pivoting.minimize_model(state.tableau, theta, old.gradient, *limits)
        point = at(trial)
        new = with_prior(point, penalty, trial, lam)
        kkt = violations(new, penalty, trial, lam, tol).max()
        # Where all rows pull one way, however weakly, the intercept is running off.
        done = (kkt <= tol) & ((jnp.abs(point.gradient[0]) < 0.999 * point.terms) | penalty.pinned[0])
        change = jnp.vdot(old.gradient + new.gradient, trial - theta) / 2 + penalty.rough_change(theta, trial, lam)
        accepted = done | ((change <= 0) & (kkt < jnp.inf))
        slow = ~(kkt < SLOW * state.kkts[state.place]) | (state.steps + 1 >= settings.max_iter)
        fits = state.thetas.at[state.place].set(trial), state.kkts.at[state.place].set(kkt), state.place + done
        return _State(
            tableau,
            jnp.where(accepted, trial, theta),
            point,
            *fits,
            ~done * (state.steps + 1),
            ~done & (slow | ~accepted),
        )

    tableau = tableau._replace(matrix=Updated.of(tableau.matrix))
    blank = jnp.zeros((len(lams), len(start)), lams.dtype), jnp.full_like(lams, jnp.inf)
    state = _State(tableau, start, at(start), *blank, place, jnp.int32(0), jnp.array(False))
    return lax.while_loop(lambda state: (state.place < len(lams)) & ~state.stale, step, state)._replace(tableau=None)
