"""A problem in the solvers' coordinates, and their answers back in the user's.

The solvers work on ``theta = (coef - prior mean) * sd`` and on centred columns divided by ``sd``, whatever the prior's
scale. The centres and sds are only coordinates, so no derivative flows through them; it does through the prior's scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxshrink.arrays import constant, fetched, is_traced, local, namespace, stacked
from jaxshrink.fitting.columns import Spread, row_of, standardized_columns, tamed, training_spreads
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import Gaussian, Likelihood, Prior, ScaledPrior
from jaxshrink.solvers.designs import Columns
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Lane, Task


class Coordinates(NamedTuple):
    """How the solvers' parameters map to the user's."""

    centre: Any  # (p,)
    unit: Any  # (p,)
    origin: Any  # (p,), the coefficients at theta = 0
    baseline: Any  # (R,) or (1, K), the linear predictor of the central row at theta = 0
    lam_unit: Any  # the user's lam for the solvers' lam of 1
    sd: Any  # (p,), equal to the unit but with derivatives, for a prior's scale
    shareable: Any  # (F,), whether these coordinates serve each lane without cancellation


@jax.jit
def _form(prior: ScaledPrior, ones: Array) -> tuple[Array | None, Array | None]:
    """A prior's slopes and precision in ``u``. The gradient of a quadratic is linear, so it reads off the precision."""
    slopes, gradient = prior.slopes(), jax.grad(prior.quadratic)
    if prior.quadratic(ones) is None:
        return slopes, None
    return slopes, gradient(ones) if prior.separable else jax.jacfwd(gradient)(ones)


def _curved(prior: Prior, unit: Array, theta: Array) -> Array:
    return -jnp.sum(prior.log_prob(theta[1:] / unit))


def _penalty(problem: Problem, form: Any, unit: Any, origin: Any, spread: Spread) -> Penalty:
    """The prior and the limits on ``theta``, for rows of this ``spread``. ``form`` is from `_form`."""
    prior, xp = problem.prior, namespace(unit, origin, spread)
    parts: dict[str, Any] = {"boxed": problem.lower is not None, "centred": problem.likelihood.shift_invariant}

    def with_intercept(part: Any, value: float = 0) -> Any:
        return xp.concatenate([xp.full(1, value, part.dtype), part]) if part.ndim == 1 else xp.pad(part, (1, 0))

    # A constant column's coefficient is 0, unless the prior has something to say of it in its own units.
    pinned, rest = spread.constant, xp.zeros_like(unit)
    if isinstance(prior, ScaledPrior):
        scale = getattr(prior, "scale", None)
        stretch = spread.sd / unit if prior.standardizes else 1 / (unit if scale is None else unit * scale)
        pinned, rest = pinned & prior.separable, rest if prior.standardizes else origin
        slopes, precision = form
        if slopes is not None:
            parts["l1"] = with_intercept(slopes * stretch)
        if prior.group_index is not None:
            parts["groups"] = with_intercept(prior.group_index.astype(np.int32) + 1)
        if precision is not None:
            parts["precision"] = with_intercept(
                precision * stretch * (stretch if prior.separable else stretch[:, None])
            )
        if is_traced(unit):
            parts["uniform"] = np.ndim(getattr(prior, "factor", 1)) == 0
    elif prior is not None:
        pinned, parts["curved"] = xp.zeros_like(pinned), Partial(_curved, prior, unit)

    lower, upper = (-np.inf, np.inf) if problem.lower is None else (problem.lower, problem.upper)
    rest = xp.clip(rest, lower, upper)

    def limit(bound: Any, on_intercept: float) -> Any:
        return with_intercept((xp.where(pinned, rest, bound) - origin) * unit, on_intercept if problem.intercept else 0)

    return Penalty(limit(lower, -np.inf), limit(upper, np.inf), **parts)


@jax.jit
def _first_intercept(rows: Rows) -> Array:
    """The best of a few guesses at the intercept-only fit, one of which is exact for each of the usual links."""
    mean = rows.weights @ rows.y
    guesses = jnp.stack([jnp.log(mean / (1 - mean)), jnp.log(mean), mean, 0 * mean])
    losses = jax.vmap(lambda guess: rows.losses(rows.offset + guess).sum())(guesses)
    return guesses[jnp.argmin(jnp.where(jnp.isfinite(losses + guesses), losses, jnp.inf))]


@jax.jit
def _curvature(likelihood: Likelihood, zero: Array) -> Array:
    return -jax.hessian(likelihood.log_prob)(zero, zero)


def centred_rows(problem: Problem, columns: Columns, weights: Any, origin: Any) -> tuple[Rows, Any]:
    """The loss with the level of the offset, and for least squares of ``y``, moved into a baseline (R,) or (1, K).

    ``origin`` (p,) is the prior's mean times the columns' sd, and joins the offset.
    """
    offset = problem.offset.T
    if is_traced(origin) or origin.any():
        offset = offset + fetched(namespace(origin).pad(origin, (1, 0)) @ local(columns))
    likelihood, centred, xp = problem.likelihood, problem.intercept, namespace(weights, offset)
    if likelihood.least_squares:
        y = xp.atleast_2d(problem.y.T)
        level = constant(row_of(y.T, xp.argmax(weights)) * centred)
        y = y - level[:, None]
        y -= offset
        if is_traced(weights) or not weights.all():
            y = tamed(y, weights > 0, xp.where(weights > 0, abs(y), 0).max(1, keepdims=True))
        rest = constant(y @ weights * centred)
        y -= rest[:, None]
        return Rows(Gaussian(), columns, y, weights, xp.zeros_like(weights)), level + rest
    offset = xp.broadcast_to(offset, (*likelihood.eta_shape, len(weights)))
    level = constant(xp.sum(offset * weights, axis=-1) * centred)
    if likelihood.shift_invariant:  # a level that all classes share changes nothing, and is left out
        offset, level = offset - level.mean(), level - level.mean()
    return Rows(likelihood, columns, problem.y[None], weights, offset - level[..., None]), -level[None]


def standardized(problem: Problem, folds: tuple[slice, ...] = (), init: Any = None) -> tuple[Task, Coordinates]:
    """The task for all rows and for the training set of each of ``folds``, which need visible values.

    ``init`` is a ``(coef, intercept)`` to start from, laid out as `in_user_units` returns them for one lane and lam.
    """
    likelihood, centred, total = problem.likelihood, problem.intercept, problem.weights.sum()
    weights = problem.weights / total
    columns, centre, spread = standardized_columns(problem.X, weights, centred)
    unit, xp = constant(spread.sd), namespace(centre)

    origin = xp.zeros_like(unit) + (getattr(problem.prior, "mean", 0) if isinstance(problem.prior, ScaledPrior) else 0)
    rows, baseline = centred_rows(problem, columns, weights, origin * unit)
    if likelihood.least_squares:
        total = total * fetched(_curvature(likelihood, 0 * total))

    coordinates = Coordinates(centre, unit, origin, baseline, total, spread.sd, xp.ones(1, bool))

    level = xp.zeros_like(baseline)
    if centred and not likelihood.least_squares and not likelihood.eta_shape:
        level = level + fetched(_first_intercept(constant(rows.for_response(problem.y))))
    start = xp.concatenate([level[..., None], xp.zeros((*level.shape, len(unit)), unit.dtype)], axis=-1)
    if init is not None:
        given = in_solver_units(init[0][:, None], init[1][:, None], coordinates)[:, 0]
        # The fit that it comes from may have failed, or be so far off that its rounding would pass for convergence.
        reach = (abs(rows.y).max() if likelihood.least_squares else 1) / xp.finfo(unit.dtype).eps ** (1 / 3)
        start = xp.where((abs(given) <= reach).all(), given, start)

    form = fetched(_form(problem.prior, xp.ones_like(unit))) if isinstance(problem.prior, ScaledPrior) else None

    def lane(weights: Any, spread: Spread) -> Lane:
        penalty = _penalty(problem, form, unit, origin, spread)
        return Lane(weights, penalty, constant(xp.clip(start, penalty.lower, penalty.upper)))

    lanes = [lane(weights, spread)]
    if folds:
        spreads, shareable = training_spreads(local(columns)[1:], weights, folds, centred)
        if likelihood.least_squares:
            shareable &= training_spreads(rows.y, weights, folds, centred)[1]
        coordinates = coordinates._replace(shareable=shareable)
        for fold, sd, is_constant in zip(folds, spreads.sd[1:], spreads.constant[1:], strict=True):
            training = weights.copy()
            training[fold] = 0
            lanes.append(lane(training / training.sum(), Spread(sd * unit, is_constant)))

    resolution = xp.finfo(unit.dtype).eps * xp.pad(1 + abs(centre) / unit, (1, 0), constant_values=1)
    return Task(rows, stacked(lanes), resolution, folds), coordinates


def in_solver_units(coef: Any, intercept: Any, coordinates: Coordinates) -> Any:
    """Coefficients (R, L, [K,] p) and intercepts (R, L, [K]) as ``theta`` (R, L, [K,] m)."""
    centre, unit, origin, baseline = coordinates[:4]
    level = intercept + coef @ centre - baseline[:, None]
    return namespace(level).concatenate([level[..., None], (coef - origin) * unit], axis=-1)


def in_user_units(theta: Any, problem: Problem, coordinates: Coordinates) -> tuple[Any, Any]:
    """``theta`` ([F,] R, L, [K,] m) as coefficients ([F,] R, L, [K,] p) and intercepts ([F,] R, L, [K]).

    A NumPy ``theta`` may be overwritten, since a copy can take longer than a wide fit's products.
    """
    (centre, unit, origin, baseline), xp = coordinates[:4], namespace(theta)
    if not is_traced(theta, origin) and not origin.any() and problem.lower is None:
        coef = np.require(theta[..., 1:], requirements="W")
        coef /= unit
    else:
        coef = theta[..., 1:] / unit + origin
        # Exactly on a limit, or exactly 0, where the change of units would round.
        for exact in (0.0,) if problem.lower is None else (0.0, problem.lower, problem.upper):
            coef = xp.where(theta[..., 1:] == (exact - origin) * unit, constant(exact) + (coef - constant(coef)), coef)
    intercept = theta[..., 0] - coef @ centre + baseline[:, None]
    return coef, intercept - intercept.mean(-1, keepdims=True) if problem.likelihood.shift_invariant else intercept
