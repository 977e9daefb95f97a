"""Newton's quadratic model, held as a swept Hessian."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.arrays import namespace
from jaxshrink.solvers import pivoting
from jaxshrink.solvers.losses import Loss
from jaxshrink.solvers.penalty import Penalty

FEW_PARAMETERS = 32  # up to here a Hessian and its factors cost little more than a gradient


def damping_for(penalty: Penalty, lam: Array, caution: Array | float = 1.0, dtype: Any = None) -> Array:
    """What (m,) is added to a unit diagonal that is held in ``dtype``, if that is not lam's own.

    The lasso sweeps singular pivots in and out, losing ``eps / damping``.
    """
    xp, eps = namespace(lam, penalty, caution), jnp.finfo(lam.dtype if dtype is None else dtype).eps
    return xp.maximum(caution * xp.where(penalty.slopes(lam) > 0, eps**0.55, 64 * eps), 64 * eps).astype(lam.dtype)


class Factored(NamedTuple):
    """The objective's Hessian at some recent ``theta``. Arrays in the methods are shaped as ``theta``."""

    tableau: pivoting.Tableau

    @classmethod
    def blank(cls, theta: Array) -> Self:
        return cls(pivoting.unswept(jnp.zeros((theta.size, theta.size), theta.dtype), jnp.zeros_like(theta.ravel())))

    @classmethod
    def at(cls, loss: Loss, penalty: Penalty, theta: Array, lam: Array, caution: Array) -> Self:
        """The model at ``theta``, with ``caution`` times the usual damping."""
        hessian = loss.hessian(theta, convex=caution > 1) + penalty.smooth_hessian(theta, lam)
        return cls.of(hessian, penalty, theta, lam, caution)

    @classmethod
    def of(cls, hessian: Array, penalty: Penalty, theta: Array, lam: Array, caution: Array) -> Self:
        """The same from the objective's ``hessian`` (theta.size, theta.size)."""
        damping = jnp.broadcast_to(damping_for(penalty, lam, caution), theta.shape)
        tableau = pivoting.unswept(hessian, damping.ravel())
        moving = penalty.moving(theta, lam).ravel()
        if not penalty.has_corners:
            return cls(pivoting.swept_on(tableau, moving))
        if theta.size <= FEW_PARAMETERS:  # pivoting soon brings them all in
            return cls(tableau)
        return cls(
            lax.cond(moving.sum() > FEW_PARAMETERS // 2, pivoting.swept_on, lambda same, _: same, tableau, moving)
        )

    def minimize(
        self, loss: Loss | None, penalty: Penalty, theta: Array, gradient: Array, lam: Array, slack: Array
    ) -> tuple[Self, Array]:
        """The model's minimiser about ``theta``, where the smooth part has this ``gradient``."""
        if not penalty.has_corners:
            return self, jnp.where(
                penalty.pinned, theta, theta + self.next_step(jnp.where(penalty.pinned, 0, gradient))
            )
        vectors = jnp.broadcast_arrays(theta, gradient, penalty.slopes(lam), penalty.lower, penalty.upper, slack)
        tableau, trial = pivoting.minimize_model(self.tableau, *(vector.ravel() for vector in vectors))
        return self._replace(tableau=tableau), trial.reshape(theta.shape)

    def next_step(self, gradient: Array) -> Array:
        """Newton's step on the active parameters."""
        return self.tableau.newton_step(gradient.ravel()).reshape(gradient.shape)

    def undetermined(self, loss: Loss, penalty: Penalty, theta: Array, lam: Array, among: Array) -> Array:
        """Whether any parameter ``among`` those marked (m,) is held by the damping and not by the Hessian."""
        return jnp.any(self.tableau.undetermined().reshape(theta.shape) & among)
