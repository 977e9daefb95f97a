"""Changes of basis that leave a smooth problem's fit alone and make it smaller or better conditioned."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxshrink.solvers.direct import independent, inverse_root
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.penalty import Penalty


class Basis(NamedTuple):
    """A problem in new parameters, with the maps between them and the old, which act on the last axis."""

    rows: Rows
    penalty: Penalty
    resolution: Array
    to_new: Callable[[Array], Array]
    to_old: Callable[[Array], Array]
    exists: Array | bool = True


def orthonormal(rows: Rows, penalty: Penalty, resolution: Array) -> Basis:
    """With no prior, orthonormal columns: then only separation can make a Hessian singular."""
    change = inverse_root(rows, penalty.pinned)
    exists = independent(jnp.sum(change**2, axis=1), resolution, ~penalty.pinned & (jnp.arange(len(change)) > 0))
    change = jnp.where(exists, change, jnp.eye(len(change), dtype=change.dtype))
    rotated = rows._replace(columns=change.T @ rows.columns)

    def to_new(theta: Array) -> Array:
        return solve_triangular(change, theta.reshape(-1, len(change)).T).T.reshape(theta.shape)

    return Basis(rotated, penalty, resolution, to_new, lambda theta: theta @ change.T, exists)


def row_space(rows: Rows, penalty: Penalty, resolution: Array, n_apart: int) -> Basis:
    """For wide ridge, n columns that span the rows, where the penalised part of the solution must lie.

    The ``n_apart`` most weakly penalised columns, the intercept first, are kept as they are. The basis comes from a
    Cholesky factor, which unlike an SVD has derivatives at tied and zero singular values.
    """
    precision, n = penalty.diagonal(), rows.columns.shape[1]
    strength = jnp.where(penalty.pinned, jnp.inf, precision).at[0].set(-1)
    apart = lax.top_k(-lax.stop_gradient(strength), n_apart)[1]
    pooled = (~penalty.pinned & (precision > 0)).at[apart].set(False)
    prior_sd = pooled / jnp.sqrt(jnp.where(pooled, precision, 1))
    whitened = rows.columns * prior_sd[:, None]
    kernel = whitened.T @ whitened
    # Centred rows are dependent, which spoils derivatives. A penalised copy of a free intercept mends that, at no cost.
    copy = lax.stop_gradient(~penalty.pinned[0] * (rows.weights @ jnp.diagonal(kernel)) / n)
    kernel += copy
    own = jnp.diagonal(kernel)
    jitter = jnp.where(own > 0, 16 * n**0.5 * jnp.finfo(own.dtype).eps * own, 1)  # rows may repeat
    root = jnp.linalg.cholesky(kernel + jnp.diag(jitter))

    fixed = jnp.where(penalty.pinned, penalty.lower, 0).at[apart].set(0)
    columns = jnp.concatenate([rows.columns[apart], solve_triangular(root, kernel, lower=True)])
    reduced, shift = rows._replace(columns=columns), fixed @ rows.columns
    if rows.likelihood.least_squares:
        reduced = reduced._replace(y=rows.y - shift)
    else:
        reduced = reduced._replace(offset=rows.offset + shift)

    def extended(part: Array, value: float) -> Array:
        return jnp.concatenate([part[apart], jnp.full(n, value, part.dtype)])

    def to_new(theta: Array) -> Array:
        return jnp.concatenate([theta[..., apart], jnp.zeros((*theta.shape[:-1], n), theta.dtype)], axis=-1)

    def to_old(theta: Array) -> Array:
        dual = solve_triangular(root.T, theta[..., n_apart:].reshape(-1, n).T).T.reshape(*theta.shape[:-1], n)
        old = (fixed + dual @ whitened.T * prior_sd).at[..., apart].set(theta[..., :n_apart])
        return old.at[..., 0].add(copy * dual.sum(-1))

    lower, upper = extended(penalty.lower, -jnp.inf), extended(penalty.upper, jnp.inf)
    penalty = replace(penalty, precision=extended(precision, 1), lower=lower, upper=upper)
    return Basis(reduced, penalty, extended(resolution, 0), to_new, to_old)
