"""The default grid of lams, from the empty model down to nearly no shrinkage."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxshrink.arrays import fetched, first, namespace
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.task import Task

LENGTH = 100


def empty_lam(dtype: Any) -> np.ndarray:
    """A lam (1,) that leaves only the unpenalised parameters, and still has a finite square."""
    return np.full(1, float(np.finfo(dtype).max) ** 0.4, dtype)


@jax.jit
def _survey(rows: Rows, thetas: Array) -> tuple[Array, Array, Array]:
    """The gradient, the size of its terms, and the Hessian's diagonal for each response."""

    def one(y: Array, theta: Array) -> tuple[Array, Array, Array]:
        point = rows.for_response(y).at(theta)
        return point.gradient, point.terms, rows.for_response(y).diagonal(theta)

    return jax.vmap(one)(rows.y, thetas)


@jax.jit
def _typical_precision(penalty: Penalty, theta: Array) -> Array:
    """A user's prior, measured along one rough direction."""
    signs = jax.random.rademacher(jax.random.key(0), theta.shape, theta.dtype)
    bend = jax.jvp(lambda theta: jax.grad(penalty.smooth)(theta, jnp.ones((), theta.dtype)), (theta,), (signs,))[1]
    return jnp.abs(jnp.mean(signs * bend)) * (jnp.arange(theta.shape[-1]) > 0)


def starts_empty(task: Task) -> bool:
    """Whether the first lane starts at its fit for `empty_lam`, which then need not be solved for."""
    lane = first(task.lanes)
    gradient, terms, _ = fetched(_survey(task.rows, lane.start))
    slopes = np.abs(gradient * lane.penalty.unpenalized(1.0)).reshape(len(terms), -1).max(1)
    return bool(np.all(slopes <= np.finfo(terms.dtype).eps ** 0.6 * terms))


def default_lams(task: Task, empty: Any, weights: Any, n_columns: int) -> Any:
    """`LENGTH` of the solvers' lams, evenly spaced in their logarithm, given the ``empty`` fits (R, ...).

    With an L1 part they start where the first coefficient enters, and fall by 1e-4, or by 1e-2 unless there are more
    rows than columns. Otherwise they run from 0.01 degrees of freedom to a penalty 1e-4 times the data's curvature.
    With R responses the grid covers that range for each.
    """
    penalty, xp = first(task.lanes.penalty), namespace(empty)
    gradient, _, curvature = fetched(_survey(task.rows, empty))
    n_rows, dtype = xp.maximum(weights.sum(), xp.sum(weights > 0, dtype=weights.dtype)), weights.dtype

    precision = penalty.diagonal() if penalty.curved is None else fetched(_typical_precision(penalty, empty[0]))
    held = (precision > 0) & ~penalty.pinned & (curvature > 0)
    balance = (curvature / xp.where(held, precision, 1))[0]
    top = 100 * xp.where(held[0], balance, 0).sum()
    bottom = 1e-4 * xp.where(held[0], balance, np.inf).min() * xp.maximum(1, n_columns / n_rows)
    # With nothing to shrink, every lam gives the same fit.
    top, bottom = xp.where(top > 0, top, 1), xp.where(top > 0, bottom, 1e-4)

    if penalty.l1 is not None:
        blocked = xp.where(gradient > 0, empty <= penalty.lower, empty >= penalty.upper) | (penalty.l1 == 0)
        pull = xp.where(blocked, 0, gradient) / xp.where(blocked, 1, penalty.l1)
        entries = fetched(penalty.norms(pull)).reshape(len(empty), -1).max(1)
        depth = xp.where(n_rows > n_columns, dtype.type(1e-4), dtype.type(1e-2))
        enters = entries.max() > 0
        top = xp.where(enters, entries.max(), top)
        bottom = xp.where(enters, xp.where(entries > 0, entries, np.inf).min() * depth, bottom)
    return top * (bottom / top) ** np.linspace(0, 1, LENGTH, dtype=dtype)
