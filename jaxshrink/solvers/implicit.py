"""Derivatives of a solution, from its optimality conditions and never through a solver's iterations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxshrink.solvers.losses import Loss
from jaxshrink.solvers.matrix_free import Operator, conjugate_gradients
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.roots import as_root

DENSE = 2048  # the most parameters whose Jacobian is formed


def active_columns(penalty: Penalty, theta: Array, size: int) -> Array:
    """Indices (size,) that start with the intercept and hold every column that ``theta`` uses or leaves free."""
    used = (theta != 0).reshape(-1, theta.shape[-1]).any(0) | penalty.unpenalized(1.0)
    return lax.top_k(used.at[0].set(True).astype(jnp.float32), size)[1]


def differentiable(loss: Loss, penalty: Penalty, theta: Array, lam: Array, ok: Array, size: int) -> Array:
    """``theta``, a solution with at most ``size`` active columns, as a function of the loss, the penalty and ``lam``.

    Parameters on a kink or a limit stay on it, and the rest keep the objective's gradient at 0. Where ``ok`` is False
    the result is a constant 0, so that nothing of a failed fit can reach the derivatives of its neighbours.
    """
    theta = jnp.where(ok, theta, 0)
    if size < theta.shape[-1]:
        chosen = active_columns(penalty, theta, size)
        active = differentiable(loss.take(chosen), penalty.take(chosen), theta[..., chosen], lam, ok, size)
        return jnp.zeros_like(theta).at[..., chosen].set(active, unique_indices=True)

    moving = penalty.moving(theta, lam) & ok
    at_limit = jnp.where(theta == penalty.lower, penalty.lower, jnp.where(theta == penalty.upper, penalty.upper, 0))
    fixed = jnp.where(ok, at_limit, 0)
    diagonal = lax.stop_gradient(jnp.where(moving, loss.diagonal(theta) + lam * penalty.diagonal(), 1))

    def stationarity(free: Array) -> Array:
        theta = jnp.where(moving, free, fixed)
        return jnp.where(moving, loss.gradient(theta) + penalty.gradient(theta, lam), free)

    def solve_linear(jacobian: Operator, target: Array) -> Array:
        if theta.size <= DENSE:
            matrix = jax.jacfwd(jacobian)(target).reshape(theta.size, theta.size)
            return cho_solve((jnp.linalg.cholesky(matrix), True), target.ravel()).reshape(theta.shape)

        def iterate(product: Operator, target: Array) -> Array:
            tol = float(jnp.finfo(target.dtype).eps) ** 0.7
            x, converged = conjugate_gradients(product, target, lambda v: v / jnp.where(diagonal > 0, diagonal, 1), tol)
            return jnp.where(converged, x, jnp.nan)

        return lax.custom_linear_solve(jacobian, target, iterate, symmetric=True)

    free = as_root(jnp.where(moving, theta, 0), stationarity, solve_linear)
    return jnp.where(moving, free, fixed)


@jax.jit
def spoil(values: Array, failed: Array, inputs: Any) -> Array:
    """``values`` with NaN where ``failed``, in every derivative with respect to ``inputs`` too, and nowhere else.

    ``failed`` has the leading axes of ``values``. A product with NaN would also reach the gradient of a neighbour, as
    ``0 * nan``. The transpose here lets 0 through.
    """
    failed = jnp.broadcast_to(jnp.reshape(failed, failed.shape + (1,) * (values.ndim - failed.ndim)), values.shape)

    def gap(anchor: Array) -> Array:
        moves = (jnp.sum(leaf - lax.stop_gradient(leaf), where=jnp.isfinite(leaf)) for leaf in jax.tree.leaves(inputs))
        return anchor - jnp.asarray(sum(moves), values.dtype)

    # A 0 that moves with every input. As a root, it reads none of them until it is differentiated.
    anchor = as_root(jnp.zeros((), values.dtype), gap, lambda _, target: target)
    return lax.custom_linear_solve(
        lambda x: x,
        jnp.where(failed, anchor, values),
        solve=lambda _, x: jnp.where(failed, jnp.nan, x),
        transpose_solve=lambda _, x: jnp.where(failed & (x != 0), jnp.nan, x),
    )
