"""The default grid of lams, from the empty model down to nearly no shrinkage."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxshrink.solvers.certificate import certify
from jaxshrink.solvers.task import Task

LENGTH = 100


def empty_lam(dtype: jnp.dtype) -> float:
    """A lam that leaves only the unpenalised parameters, and still has a finite square."""
    return float(jnp.finfo(dtype).max) ** 0.4


@jax.jit
def starts_empty(task: Task) -> Array:
    """Whether the first lane starts at its fit for `empty_lam`, which then need not be solved for."""
    lane, dtype = jax.tree.map(lambda x: x[0], task.lanes), task.resolution.dtype
    lam, tol = jnp.asarray(empty_lam(dtype), dtype), jnp.finfo(dtype).eps ** 0.6

    def kkt(y: Array, theta: Array) -> Array:
        return certify(task.rows.for_response(y).at(theta), lane.penalty, theta, lam, tol)

    return jnp.all(jax.vmap(kkt)(task.rows.y, lane.start) <= tol)


@jax.jit
def default_lams(task: Task, empty: Array, weights: Array, n_columns: int) -> Array:
    """`LENGTH` of the solvers' lams, evenly spaced in their logarithm, given the ``empty`` fits (R, ...).

    With an L1 part they start where the first coefficient enters, and fall by 1e-4, or by 1e-2 unless there are more
    rows than columns. Otherwise they run from 0.01 degrees of freedom to a penalty 1e-4 times the data's curvature.
    With R responses the grid covers that range for each.
    """
    penalty = jax.tree.map(lambda x: x[0], task.lanes.penalty)
    n_rows = jnp.maximum(weights.sum(), jnp.sum(weights > 0))
    zero = jnp.zeros((), empty.dtype)

    def ends(y: Array, theta: Array) -> tuple[Array, Array]:
        rows = task.rows.for_response(y)
        if penalty.curved is None:
            precision = penalty.diagonal()
        else:  # a user's prior is measured along one rough direction
            signs = jax.random.rademacher(jax.random.key(0), theta.shape, theta.dtype)
            bend = jax.jvp(lambda theta: jax.grad(penalty.smooth)(theta, zero + 1), (theta,), (signs,))[1]
            precision = jnp.abs(jnp.mean(signs * bend)) * (jnp.arange(theta.shape[-1]) > 0)
        curvature = rows.diagonal(theta)
        held = (precision > 0) & ~penalty.pinned & (curvature > 0)
        balance = curvature / jnp.where(held, precision, 1)
        top = 100 * jnp.sum(balance, where=held)
        bottom = 1e-4 * jnp.min(balance, where=held, initial=jnp.inf) * jnp.maximum(1, n_columns / n_rows)
        if penalty.l1 is not None:
            pull = penalty.steepest(theta, rows.at(theta).gradient, zero)
            entry = penalty.norms(jnp.where(penalty.l1 > 0, pull, 0) / jnp.where(penalty.l1 > 0, penalty.l1, 1)).max()
            top = jnp.where(entry > 0, entry, top)
            bottom = jnp.where(entry > 0, entry * jnp.where(n_rows > n_columns, 1e-4, 1e-2), bottom)
        return top, bottom

    tops, bottoms = jax.vmap(ends)(task.rows.y, empty)
    # With nothing to shrink, every lam gives the same fit.
    top, bottom = jnp.where(tops.max() > 0, jnp.stack([tops.max(), bottoms.min()]), jnp.array([1, 1e-4], zero.dtype))
    return top * (bottom / top) ** jnp.linspace(0, 1, LENGTH, dtype=zero.dtype)
