"""What every solver is asked for and what it returns: an answer with the proof that it is one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxshrink.errors import Status
from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.losses import Point
from jaxshrink.solvers.penalty import Penalty


class Settings(PyTree):
    """How to solve."""

    tol: Any
    max_iter: Any  # for each lam
    max_active: int | None = static(default=None)  # the size of the working set when shapes cannot follow the data
    side_by_side: bool = static(default=False)  # folds and lams under vmap, and not in turn
    coarse: bool = static(default=False)  # Newton's steps by products in float32, where those are known to suit
    cautious: bool = static(default=False)  # a second try, with none of the shortcuts


class Solution(NamedTuple):
    """Fits along a grid. ``status`` and ``kkt`` have the leading axes of ``theta``."""

    theta: Any
    status: Any
    kkt: Any
    df: Any = None  # where the solver has it at no cost
    squared_error: Any = None  # likewise; see `Task.squared_errors`
    used: Any = None  # (m,), where theta leaves out the columns that are 0 in every fit


def with_prior(point: Point, penalty: Penalty, theta: Array, lam: Array) -> Point:
    """A loss's ``point`` made into the objective's: its whole value, and the gradient of its smooth part."""
    value, gradient = jax.value_and_grad(penalty.smooth)(theta, lam)
    return point._replace(value=point.value + value + penalty.rough(theta, lam), gradient=point.gradient + gradient)


def aim(tol: Any) -> Any:
    """The `kkt` worth a few more steps. In float32 the yardstick is often rounding's worst case, and so too kind."""
    return tol / 8 if tol.dtype == jnp.float32 else tol


def yardstick(point: Point, penalty: Penalty, theta: Array, lam: Array, tol: Array) -> Array:
    """What each parameter's violation is measured against.

    That is ``lam`` where an L1 part is in force, or the parameter's slope if less (for a free one, the largest slope).
    It is never more than the size of the gradient's terms, nor so small that ``tol`` times it is lost in rounding.
    """
    slopes, floats = penalty.slopes(lam), jnp.finfo(theta.dtype)
    own = jnp.where(slopes > 0, slopes, lam * penalty.slopes(1).max())
    strength = jnp.where(own > 0, jnp.minimum(own, lam), jnp.inf)
    stiffness = point.curvature * jnp.abs(theta).sum() + lam * penalty.diagonal() * jnp.abs(theta)
    rounding = 8 * floats.eps * (point.terms + stiffness) + floats.tiny
    return jnp.maximum(jnp.minimum(strength, point.terms), rounding / tol)


def violations(point: Point, penalty: Penalty, theta: Array, lam: Array, tol: Array) -> Array:
    """How far each parameter is from its optimality condition, given the objective's ``point``. The worst is `kkt`."""
    relative = jnp.abs(penalty.steepest(theta, point.gradient, lam)) / yardstick(point, penalty, theta, lam, tol)
    return jnp.where(jnp.isnan(relative) | ~jnp.isfinite(point.gradient), jnp.inf, relative)


def strict_kkt(point: Point, penalty: Penalty, theta: Array, lam: Array, tol: Array) -> Array:
    """The worst of the `violations`, where rounding excuses no more than a tenth of the yardstick.

    This is for solvers that never look at the objective's value. A wild ``theta`` would hide behind its own rounding.
    """
    excused, unexcused = (violations(point, penalty, theta, lam, own) for own in (tol, jnp.full_like(tol, jnp.inf)))
    return jnp.maximum(excused, 10 * tol * unexcused).max()


def certify(point: Point, penalty: Penalty, theta: Array, lam: Array, tol: Array) -> Array:
    """The `kkt` of ``theta``, given the loss's ``point`` there."""
    return violations(with_prior(point, penalty, theta, lam), penalty, theta, lam, tol).max()


def verdict(converged: Array, exists: Array | bool = True) -> Array:
    """The `Status` of a fit."""
    status = jnp.where(converged, int(Status.OK), int(Status.NOT_CONVERGED))
    return jnp.where(exists, status, int(Status.NO_SOLUTION)).astype(jnp.int32)


def estimated_change(old: Point, new: Point, penalty: Penalty, theta: Array, trial: Array, lam: Array) -> Array:
    """The objective's change from ``theta`` to ``trial``, by the trapezium rule on the gradients at those points."""
    return jnp.sum((old.gradient + new.gradient) * (trial - theta)) / 2 + penalty.rough_change(theta, trial, lam)


def runs_off(gradient: Array, terms: Array, penalty: Penalty) -> Array:
    """Whether all rows pull an intercept one way, however weakly. ``terms`` is the size of each intercept's pulls."""
    return jnp.any(jnp.abs(gradient[..., 0]) >= 0.999 * terms) & ~penalty.pinned[0]


def descends(old: Point, new: Point, theta: Array, estimate: Array) -> Array:
    """Whether a step lowered the objective.

    Near a solution the change in value is lost in rounding, so there its ``estimate`` from gradients decides.
    """
    eps = jnp.finfo(theta.dtype).eps
    noise = jnp.sqrt(eps) * jnp.abs(old.value) + 8 * eps * old.curvature * (1 + jnp.abs(theta).sum()) ** 2
    change = new.value - old.value
    return jnp.isfinite(new.terms + new.value) & ((change < -noise) | ((change <= noise) & (estimate <= 0)))
