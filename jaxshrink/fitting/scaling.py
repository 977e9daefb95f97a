"""A problem in the solvers' coordinates, and their answers back in the user's.

The solvers work on ``theta = (coef - prior mean) * sd`` and on centred columns divided by ``sd``, whatever the prior's
scale. The centres and sds are only coordinates, so no derivative flows through them; it does through the prior's scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import Gaussian, Prior, ScaledPrior
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Blocks, Lane, Task

WILD = 1e6  # a row of weight 0 is blanked where it lies more sds out than this
NARROW = 1e-4  # a training set with a smaller share of a column's sum of squares needs coordinates of its own


class Coordinates(NamedTuple):
    """How the solvers' parameters map to the user's."""

    centre: Array  # (p,)
    unit: Array  # (p,)
    origin: Array  # (p,), the coefficients at theta = 0
    baseline: Array  # (R,) or (1, K), the linear predictor of the central row at theta = 0
    lam_unit: Array  # the user's lam for the solvers' lam of 1
    scale_sd: Array  # (p,), the sds that fill in a prior's scale
    shareable: Array  # (F,), whether these coordinates serve each lane without cancellation


class Spread(NamedTuple):
    sd: Array  # 1 for a constant column
    constant: Array


def _moments(values: Array, weights: Array, centred: bool) -> tuple[Array, Spread]:
    """The weighted mean and spread of each column of ``values`` (n, p), or 0 and its root mean square."""
    present = (weights > 0)[:, None]
    # Measured from one of its own values, a constant column is exactly 0 and a distant origin costs no digits.
    reference = lax.stop_gradient(values[jnp.argmax(weights)] * centred)
    reach = lax.stop_gradient(jnp.where(present, jnp.abs(values - reference), 0).max(0))
    constant = reach <= 4 * jnp.finfo(values.dtype).eps * jnp.abs(reference)
    reach = jnp.where(constant, 1, reach)
    relative = (values - reference) / reach
    relative = jnp.where(present | (jnp.abs(relative) < WILD), relative, 0)
    shift = jnp.sum(weights[:, None] * relative, axis=0) * centred
    variance = jnp.sum(weights[:, None] * (relative - shift) ** 2, axis=0)
    return reference + shift * reach, Spread(reach * jnp.sqrt(jnp.where(constant, 1, variance)), constant)


def _training_spreads(values: Array, weights: Array, blocks: Blocks, centred: bool) -> tuple[Spread, Array]:
    """The spread (F, m) of each row of ``values`` (m, n) in each lane, and whether it can be trusted (F,)."""

    def summarize(weights: Array, values: Array) -> tuple[Array, ...]:
        return jnp.where(weights > 0, values, jnp.inf).min(1), jnp.where(weights > 0, values, -jnp.inf).max(1)

    def sums(weights: Array, values: Array) -> tuple[Array, Array]:
        return jnp.sum(weights * values, axis=1) * centred, jnp.sum(weights * values**2, axis=1)

    mean, square = blocks.training_means(sums, weights, values)
    lowest, highest = blocks.map(summarize, weights, values)
    held_out = jnp.eye(len(lowest) + 1, len(lowest), k=-1, dtype=bool)[..., None]
    lowest, highest = jnp.where(held_out, jnp.inf, lowest).min(1), jnp.where(held_out, -jnp.inf, highest).max(1)
    constant, variance = (lowest == highest) & (centred | (highest == 0)), square - mean**2
    share = jnp.sum(weights * (blocks.labels != jnp.arange(-1, len(blocks.starts))[:, None]), axis=1)
    trusted = jnp.all(constant | (share[:, None] * variance > NARROW * square[0]), axis=1) & (share > NARROW)
    return Spread(jnp.sqrt(jnp.where(constant | ~(variance > 0), 1, variance)), constant), trusted


def _curved(prior: Prior, unit: Array, theta: Array) -> Array:
    return -jnp.sum(prior.log_prob(theta[1:] / unit))


def _penalty(problem: Problem, unit: Array, origin: Array, spread: Spread) -> Penalty:
    """The prior and the limits on ``theta``, for rows on which the columns have this ``spread``."""
    prior, ones = problem.prior, jnp.ones_like(unit)
    parts: dict[str, Any] = {}
    # A constant column's coefficient is 0, unless the prior has something to say of it in its own units.
    pinned, rest = spread.constant, jnp.zeros_like(unit)
    if isinstance(prior, ScaledPrior):
        stretch = spread.sd / unit if prior.standardizes else 1 / (unit * prior.setting("scale", 1.0))
        pinned, rest = pinned & prior.separable, rest if prior.standardizes else origin
        if (slopes := prior.slopes()) is not None:
            parts["l1"] = jnp.pad(slopes * stretch, (1, 0))
        if prior.group_index is not None:
            parts["groups"] = jnp.pad(jnp.asarray(prior.group_index, jnp.int32) + 1, (1, 0))
        if prior.quadratic(ones) is not None:
            gradient = jax.grad(lambda theta: prior.quadratic(theta * stretch))  # linear, so it reads off the precision
            parts["precision"] = jnp.pad(gradient(ones) if prior.separable else jax.jacfwd(gradient)(ones), (1, 0))
        parts["uniform"] = jnp.ndim(getattr(prior, "factor", 1)) == 0
    elif prior is not None:
        pinned, parts["curved"] = jnp.zeros_like(pinned), Partial(_curved, prior, unit)

    lower, upper = (-jnp.inf * ones, jnp.inf * ones) if problem.lower is None else (problem.lower, problem.upper)
    rest = jnp.clip(rest, lower, upper)

    def limit(bound: Array, on_intercept: float) -> Array:
        bound = (jnp.where(pinned, rest, bound) - origin) * unit
        return jnp.pad(bound, (1, 0), constant_values=on_intercept if problem.intercept else 0)

    flags = {"boxed": problem.lower is not None, "centred": problem.likelihood.shift_invariant}
    return Penalty(limit(lower, -jnp.inf), limit(upper, jnp.inf), **parts, **flags)


def _first_intercept(rows: Rows) -> Array:
    """The best of a few guesses at the intercept-only fit, one of which is exact for each of the usual links."""
    mean = rows.weights @ rows.y
    guesses = jnp.stack([jnp.log(mean / (1 - mean)), jnp.log(mean), mean, 0 * mean])
    losses = jax.vmap(lambda guess: rows.losses(rows.offset + guess).sum())(guesses)
    return guesses[jnp.argmin(jnp.where(jnp.isfinite(losses + guesses), losses, jnp.inf))]


@jax.jit
def standardized(problem: Problem, blocks: Blocks | None = None, init: Any = None) -> tuple[Task, Coordinates]:
    """The task for all rows and for each training set of ``blocks``.

    ``init`` is a ``(coef, intercept)`` to start from, laid out as `in_user_units` returns them for one lane and lam.
    """
    X, likelihood, centred = problem.X, problem.likelihood, problem.intercept
    total = problem.weights.sum()
    weights = problem.weights / total
    mean, spread = _moments(X, weights, centred)
    centre, unit = lax.stop_gradient((mean, spread.sd))
    scaled = (X - centre) / unit
    scaled = jnp.where((weights > 0)[:, None] | (jnp.abs(scaled) < WILD), scaled, 0)
    scaled = jnp.where(spread.constant, scaled - lax.stop_gradient(scaled), scaled)
    columns = jnp.concatenate([jnp.full((1, len(X)), centred, X.dtype), scaled.T])

    origin = jnp.zeros_like(unit) + (problem.prior.setting("mean", 0) if isinstance(problem.prior, ScaledPrior) else 0)
    offset = problem.offset.T + jnp.pad(origin * unit, (1, 0)) @ columns
    if likelihood.least_squares:
        y = jnp.atleast_2d(problem.y.T)
        level = lax.stop_gradient(_moments(y.T, weights, True)[0] * centred)
        y = y - level[:, None] - offset
        y = jnp.where(
            (weights > 0) | (jnp.abs(y) < WILD * jnp.abs(y).max(1, where=weights > 0, initial=0, keepdims=True)), y, 0
        )
        rest = lax.stop_gradient(y @ weights * centred)
        rows, baseline = Rows(Gaussian(), columns, y - rest[:, None], weights, jnp.zeros_like(weights)), level + rest
        total *= -jax.hessian(likelihood.log_prob)(jnp.zeros_like(total), jnp.zeros_like(total))
    else:
        offset = jnp.broadcast_to(offset, (*likelihood.eta_shape, len(X)))
        level = lax.stop_gradient(jnp.sum(offset * weights, axis=-1) * centred)
        level -= level.mean() * likelihood.shift_invariant  # which keeps the intercepts' sum at 0
        rows, baseline = Rows(likelihood, columns, problem.y, weights, offset - level[..., None]), -level[None]

    start = jnp.zeros((*baseline.shape, len(columns)), X.dtype)
    if centred and not likelihood.least_squares and not likelihood.eta_shape:
        start = start.at[:, 0].set(_first_intercept(rows))
    if init is not None:
        coef, intercept = init
        given = jnp.concatenate([(intercept + coef @ centre - baseline)[..., None], (coef - origin) * unit], axis=-1)
        start = jnp.where(jnp.isfinite(given).all(), given, start)  # the fit that it comes from may have failed
    rows = rows._replace(y=jnp.atleast_2d(rows.y))

    if blocks is None:
        spreads, shareable, lane_weights = jax.tree.map(lambda x: x[None], (spread, jnp.array(True), weights))
    else:
        spreads, shareable = _training_spreads(columns[1:], weights, blocks, centred)
        spreads = Spread(spreads.sd * unit, spreads.constant)
        if likelihood.least_squares:
            shareable &= _training_spreads(rows.y, weights, blocks, centred)[1]
        lane_weights = weights * (blocks.labels != jnp.arange(-1, len(blocks.starts))[:, None])
        lane_weights /= lane_weights.sum(1, keepdims=True)

    def lane(weights: Array, spread: Spread) -> Lane:
        penalty = _penalty(problem, unit, origin, spread)
        return Lane(weights, penalty, jnp.clip(start, penalty.lower, penalty.upper))

    resolution = jnp.finfo(X.dtype).eps * jnp.pad(1 + jnp.abs(centre) / unit, (1, 0), constant_values=1)
    task = Task(rows, jax.vmap(lane)(lane_weights, spreads), resolution, blocks)
    return task, Coordinates(centre, unit, origin, baseline, total, spread.sd, shareable)


def in_user_units(theta: Array, problem: Problem, coordinates: Coordinates) -> tuple[Array, Array]:
    """``theta`` (F, R, L, [K,] m) as coefficients (F, R, L, [K,] p) and intercepts (F, R, L, [K])."""
    centre, unit, origin, baseline = coordinates[:4]
    coef = origin + theta[..., 1:] / unit
    # Exactly on a limit, or exactly 0, where the change of units would round.
    for exact in (0.0,) if problem.lower is None else (0.0, problem.lower, problem.upper):
        rounded = theta[..., 1:] == (exact - origin) * unit
        coef = jnp.where(rounded, lax.stop_gradient(exact) + (coef - lax.stop_gradient(coef)), coef)
    return coef, theta[..., 0] - coef @ centre + baseline[:, None]
