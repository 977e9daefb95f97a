"""Newton's method for neighbouring lams on a working set, with no safeguards: it gives up where `newton` would persist.

Forming and sweeping a Hessian costs as much as twenty steps. So a tableau is handed on from one set to the next, and
`secants` make up for its age, until the steps that it wastes would have paid for a new one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, selected
from jaxshrink.solvers import pivoting, tableaus
from jaxshrink.solvers.certificate import (
    Settings,
    Solution,
    aim,
    estimated_change,
    runs_off,
    strict_kkt,
    with_prior,
    yardstick,
)
from jaxshrink.solvers.losses import Point, Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.secants import RECOIL, best_mix, stiffened

HESSIANS = 3  # at one lam
USUAL = 4  # steps at one lam
PRICE = 12  # steps beyond the usual, after which a new Hessian is worth its cost
CHEAP = 8e6  # products in a Hessian, up to which its tableau is as soon formed as moved
SHARES = 8, 2, 1  # products take the first eighth of a set, its first half or all of it, as the rest is filling


class _Model(NamedTuple):
    """What stands in for the Hessian."""

    tableau: Any
    trail: Any  # (3, 3, m): the last step, the one before, and the sum at this lam, as `_advance` remembers them
    stiffness: Any  # the true Hessian over the tableau's, as one number
    waste: Any


class Legacy(NamedTuple):
    """What one set leaves to the next."""

    names: np.ndarray  # (m,), of its columns
    curvatures: np.ndarray  # (n,), of which the tableau was made
    model: _Model
    latest: np.ndarray  # (n,), the curvatures where the model now stands


class _Tiers(NamedTuple):
    """A set's columns without most of its filling. One compiled loop serves all `SHARES`, as each has its own place."""

    columns: list[Any]  # of which all but one only lend their shapes
    which: Any


class _Fits(NamedTuple):
    theta: Any  # (L, m)
    eta: Any  # (L, n)
    kkt: Any


class _State(NamedTuple):
    model: _Model
    theta: Array
    eta: Array
    point: Point  # of the loss; only the gradient and its terms are kept up
    fits: _Fits
    place: Array
    steps: Array  # at this lam


def suits(rows: Rows, penalty: Penalty, lams: Any) -> bool:
    """Whether the problem is of a kind for `walk`, which also needs a prior that holds every column."""
    is_plain = isinstance(rows.columns, np.ndarray) and not rows.likelihood.eta_shape and penalty.groups is None
    return is_plain and len(lams) > 1


def walk(
    rows: Rows, penalty: Penalty, lams: Any, start: Any, settings: Settings, names: np.ndarray, legacy: Legacy | None
) -> tuple[Solution, Any, Legacy] | None:
    """The fits at descending ``lams`` (L,), all certified, and their linear predictors (L, n); or else None.

    The set is the columns of ``rows`` that have these ``names`` (m,). A name past them all is pinned filling,
    and comes last.
    """
    widths = [len(names) // share for share in SHARES]
    which = np.searchsorted(widths, np.sum(names < len(rows.columns)))
    tiers, rows = _Tiers([rows.columns[:width] for width in widths], which), rows.take(names[: widths[which]])
    tiers.columns[which] = rows.columns
    advance = partial(_advance, rows._replace(columns=None), tiers, penalty, lams, settings)

    fits = _Fits(*(np.zeros((len(lams), *shape), lams.dtype) for shape in (start.shape, rows.y.shape, ())))
    theta, places, heir = start, [0], legacy and _inherited(legacy, names, rows, penalty, lams[0])
    while (place := places[-1]) < len(lams):
        if places.count(place) > min(HESSIANS, settings.max_iter):
            return None
        if heir is None or heir.model.waste >= PRICE:
            heir = _renewed(heir or legacy, names, rows, penalty, theta, lams[place])
            if np.isnan(heir.model.tableau.matrix.base[0, 0]):
                return None
        theta, fits, place, model, latest = fetched(advance(fits, place, theta, heir.model, heir.curvatures.sum()))
        heir, places = heir._replace(model=model, latest=latest), [*places, int(place)]
    assert heir is not None
    return Solution(fits.theta, np.zeros(len(lams), np.int32), fits.kkt), fits.eta, heir


def _renewed(last: Legacy | None, names: np.ndarray, rows: Rows, penalty: Penalty, theta: Any, lam: Any) -> Legacy:
    """A fresh model at ``theta``, where any ``last`` one stands. Once float32 has failed, it is not tried again."""
    if last is None:
        dtype = lam.dtype if rows.likelihood.least_squares else np.float32  # there an exact tableau needs only one step
        curvatures = rows.visible_curvatures(theta[: len(rows.columns)])
    else:
        dtype, curvatures = last.model.tableau.matrix.base.dtype, last.latest
    curvatures = np.maximum(curvatures, 0)
    tableau = tableaus.formed(rows.columns, curvatures, penalty, theta, lam, dtype)
    memory = np.zeros((3, 3, len(theta)), lam.dtype), np.ones((), lam.dtype), np.int32(0)
    return Legacy(names, curvatures, _Model(tableau, *memory), curvatures)


def _inherited(legacy: Legacy, names: np.ndarray, rows: Rows, penalty: Penalty, lam: Any) -> Legacy | None:
    """The ``legacy`` on the columns of a new set, if enough of it is still of use."""
    order, (tableau, trail, *_) = np.argsort(legacy.names), legacy.model
    places = order[np.searchsorted(legacy.names, names, sorter=order) % len(order)]
    places = np.where((legacy.names[places] == names) & ~penalty.pinned, places, -1)
    kept, is_due = places[places >= 0], 2 * legacy.model.waste >= PRICE
    is_few = len(kept) ** 2 * len(rows.y) < CHEAP or 2 * len(kept) < np.sum(~penalty.pinned)
    if is_due or is_few or tableau.swept[kept].sum() < tableau.swept.sum():
        return None
    tableau = tableaus.moved(tableau, places, rows.columns, legacy.curvatures, penalty, lam)
    model = legacy.model._replace(tableau=tableau, trail=trail[..., places] * (places >= 0))
    return legacy._replace(names=names, model=model)


@jax.jit
def _products(rows: Rows, tiers: _Tiers, theta: Array) -> tuple[Array, Array, Array]:
    """The linear predictors (n,), the rows' slopes there, and the gradient (m,)."""

    def on(columns: Array) -> tuple[Array, Array, Array]:
        own = rows._replace(columns=columns)
        eta = own.eta(theta[: len(columns)])
        slopes = lax.optimization_barrier(own.slopes(eta))
        return eta, slopes, jnp.pad(own.pulled(slopes), (0, len(theta) - len(columns)))

    return lax.switch(tiers.which, [partial(on, columns) for columns in tiers.columns])


@jax.jit
def _advance(
    rows: Rows,
    tiers: _Tiers,
    penalty: Penalty,
    lams: Array,
    settings: Settings,
    fits: _Fits,
    place: Array,
    start: Array,
    model: _Model,
    curvature: Array,
) -> tuple[Array, _Fits, Array, _Model, Array]:
    """Step down ``lams`` from ``place`` for as long as the model serves.

    Returns the last theta, the ``fits`` filled in up to a new place, the model, and the curvatures at that theta.
    A step is remembered as its change in theta, its change in the gradient, and the change that the tableau expected.
    """
    tol, is_exact = settings.tol, rows.likelihood.least_squares and penalty.precision is None
    wanted = tol if rows.likelihood.least_squares else aim(tol)

    def at(theta: Array) -> tuple[Array, Point]:
        eta, slopes, gradient = _products(rows, tiers, theta)
        return eta, Point(curvature, gradient, jnp.abs(slopes).sum(), curvature)

    def step(state: _State) -> _State:
        (tableau, trail, stiffness, waste), theta, lam = state.model, state.theta, lams[state.place]
        old = with_prior(state.point, penalty, theta, lam)
        gradient, slack = old.gradient, wanted / 8 * yardstick(old, penalty, theta, lam, tol)
        if not is_exact:
            steps, changes, modelled = trail[:2].swapaxes(0, 1)
            residual = jnp.where(penalty.moving(theta, lam), penalty.steepest(theta, gradient, lam), 0)
            gradient += sum(best_mix(steps, changes, residual)[:, None] * (changes - stiffness * modelled))
        problem = gradient / stiffness, penalty.slopes(lam / stiffness), penalty.lower, penalty.upper, slack / stiffness
        tableau, trial = pivoting.minimize_model(tableau, theta, *problem)

        eta, point = at(trial)
        new = with_prior(point, penalty, trial, lam)
        kkt = strict_kkt(new, penalty, trial, lam, tol) + runs_off(point.gradient, point.terms, penalty)
        done = kkt <= jnp.where(state.steps < jnp.minimum(USUAL, settings.max_iter) - 1, wanted, tol)
        accepted = done | ((estimated_change(old, new, penalty, theta, trial, lam) <= 0) & (kkt < jnp.inf))
        if not is_exact:
            # The tableau's own change of gradient took each moving parameter's violation to 0.
            change = new.gradient - old.gradient
            expected = jnp.where(penalty.moving(trial, lam), -penalty.steepest(trial, gradient, lam), change)
            last = jnp.stack([trial - theta, change, expected / stiffness])
            # A new lam remembers only the whole way from the last one, which is the best guide along the path.
            onward, within = [last + trail[2], 0 * last, 0 * last], [last, trail[0], last + trail[2]]
            trail = jnp.where(accepted, jnp.where(done, jnp.stack(onward), jnp.stack(within)), 0)
            scaled = jnp.where(state.steps > 0, stiffened(stiffness, *jnp.sum(last[0] * last[1:], axis=1)), stiffness)
            stiffness = jnp.where(accepted, scaled, RECOIL * stiffness)

        is_stuck = ~accepted | ~(kkt < state.fits.kkt[state.place])
        cost = jnp.where(state.steps + 1 >= settings.max_iter, PRICE, jnp.where(is_stuck, USUAL, state.steps >= USUAL))
        model = _Model(tableau, trail, stiffness, waste + ~done * cost)
        fits = jax.tree.map(lambda so_far, new: so_far.at[state.place].set(new), state.fits, _Fits(trial, eta, kkt))
        theta, eta, point = selected(accepted, (trial, eta, point), (theta, state.eta, state.point))
        return _State(model, theta, eta, point, fits, state.place + done, ~done * (state.steps + 1))

    fits = fits._replace(kkt=jnp.where(jnp.arange(len(lams)) < place, fits.kkt, jnp.inf))
    state = _State(model, start, *at(start), fits, place, jnp.int32(0))
    end = lax.while_loop(lambda state: (state.place < len(lams)) & (state.model.waste < PRICE), step, state)
    return end.theta, end.fits, end.place, end.model, rows.curvatures(end.eta)
