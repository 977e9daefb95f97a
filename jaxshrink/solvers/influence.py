"""How much a fit follows its own data: degrees of freedom."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxshrink.arrays import fetched, is_traced, stacked
from jaxshrink.solvers import bases
from jaxshrink.solvers.implicit import active_columns
from jaxshrink.solvers.losses import Loss, Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.routes import DENSE, columns_apart, has_sparse_solution, is_wide_ridge


@partial(jax.jit, static_argnums=(4, 5))
def _trace_of_hat(rows: Rows, penalty: Penalty, thetas: Array, lams: Array, size: int, n_apart: int) -> Array:
    """The trace (L,) of the hat matrix on the active columns, less the intercept's share; NaN if too large to form.

    ``thetas`` (L, ...) has at most ``size`` active columns at each lam. ``n_apart`` is as for `bases.row_space`.
    """
    m = len(penalty.lower)
    etas = rows.eta(thetas) if not rows.likelihood.least_squares else None
    if is_wide_ridge(rows, penalty):
        rows, penalty, *_ = bases.row_space(rows, penalty, jnp.zeros_like(penalty.lower), n_apart)
        thetas = jnp.zeros((*thetas.shape[:-1], len(penalty.lower)), thetas.dtype)
        thetas, size = jnp.clip(thetas, penalty.lower, penalty.upper), len(penalty.lower)
        m = size
    if size * thetas[0].size // m > DENSE:
        return jnp.full_like(lams, jnp.nan)
    loss = rows.condensed() if m <= DENSE and m <= 4 * size else rows

    def trace(fit: tuple[Array, Array, Array | None]) -> Array:
        theta, lam, eta = fit
        own: Loss = loss
        active = penalty
        if size < m:
            chosen = active_columns(penalty, theta, size)
            own, active, theta = loss.take(chosen), penalty.take(chosen), theta[..., chosen]
        data = own.hessian_at(eta) if isinstance(own, Rows) and eta is not None else own.hessian(theta)
        prior = active.smooth_hessian(theta, lam)
        if active.groups is not None:
            prior += jax.hessian(active.rough)(theta, lam).reshape(prior.shape)
        moving = active.moving(theta, lam).ravel()
        both = moving & moving[:, None]
        total = jnp.where(both, data + prior, jnp.diag(~moving))
        hat = cho_solve((jnp.linalg.cholesky(total), True), jnp.where(both, data, 0))
        return jnp.trace(hat) - _intercepts(active, rows)

    return lax.map(jax.checkpoint(trace), (thetas, lams, etas))


def _intercepts(penalty: Penalty, rows: Rows) -> Any:
    return ~penalty.pinned[0] * (max(rows.likelihood.eta_shape, default=1) - penalty.centred)


def degrees_of_freedom(rows: Rows, penalty: Penalty, thetas: Any, lams: Any, size: int) -> Any:
    """The effective number (R, L) of coefficients in ``thetas`` (R, L, ...), none of which has over ``size`` active."""
    if penalty.precision is None and penalty.curved is None and penalty.groups is None:
        moving = penalty.moving(thetas.reshape(*thetas.shape[:2], -1, thetas.shape[-1]), lams[:, None, None])
        # Where all classes move, one shift of them changes nothing.
        count = moving.sum((2, 3)) - penalty.centred * moving.all(2).sum(2)
        return (count - _intercepts(penalty, rows)).astype(lams.dtype)
    n_apart = columns_apart(rows, penalty) if is_wide_ridge(rows, penalty) else 0
    if has_sparse_solution(penalty) and not is_traced(thetas):
        used = (thetas != 0).reshape(*thetas.shape[:2], -1, thetas.shape[-1]).any(2) | penalty.unpenalized(1.0)
        size = min(size, max(64, 1 << int(used.sum(-1).max()).bit_length()))

    def of_response(own: tuple[Array, Array]) -> Array:
        return _trace_of_hat(rows.for_response(own[0]), penalty, own[1], lams, size, n_apart)

    if is_traced(thetas):
        return lax.map(of_response, (rows.y, thetas))
    return stacked([fetched(of_response(own)) for own in zip(rows.y, thetas, strict=True)])
