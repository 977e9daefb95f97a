"""How much a fit follows its own data: degrees of freedom."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxshrink.solvers import bases
from jaxshrink.solvers.implicit import active_columns
from jaxshrink.solvers.losses import Loss, Rows
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.routes import DENSE, is_wide_ridge


def degrees_of_freedom(rows: Rows, penalty: Penalty, thetas: Array, lams: Array, size: int, n_apart: int) -> Array:
    """The trace (L,) of the hat matrix on the active columns, less the intercept's share; NaN if too large to form.

    ``thetas`` (L, ...) has at most ``size`` active columns at each lam. ``n_apart`` is as for `bases.row_space`.
    """
    m = len(penalty.lower)
    if penalty.precision is None and penalty.curved is None and penalty.groups is None:
        return jax.vmap(lambda theta, lam: _count(penalty, theta, lam).astype(lams.dtype))(thetas, lams)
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
        return jnp.trace(hat) - _intercepts(active, theta)

    return lax.map(jax.checkpoint(trace), (thetas, lams, etas))


def _intercepts(penalty: Penalty, theta: Array) -> Array:
    return ~penalty.pinned[0] * (theta.size // theta.shape[-1] - penalty.centred)


def _count(penalty: Penalty, theta: Array, lam: Array) -> Array:
    """The number of moving parameters, less one for each column in which a shift of all classes changes nothing."""
    moving = penalty.moving(theta, lam)
    return moving.sum() - (moving.all(0).sum() if penalty.centred else 0) - _intercepts(penalty, theta)
