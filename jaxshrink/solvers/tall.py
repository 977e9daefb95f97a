"""The gradients of many fits on the same tall rows.

A CPU reads large columns once for both products. Each core takes its share of the rows, in blocks that stay in cache.
"""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, local
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.losses import Rows

LARGE = 2**21  # entries in the columns, under which reading them twice costs less than the blocks do
CACHED = 2**16  # entries in a block's columns, linear predictors and slopes
FEWEST = 64  # rows in a block


def takes_blocks(rows: Rows) -> bool:
    return isinstance(local(rows.columns), np.ndarray) and rows.columns.size >= LARGE


def gradients(rows: Rows, weights: Array, thetas: Array) -> Any:
    """The gradients (F, S, [K,] m) at ``thetas`` under ``weights`` (F, n), and the sizes (F, S, [K]) of their terms."""
    if not takes_blocks(rows):
        return _at_once(rows, weights, thetas)
    m, n = rows.columns.shape
    size = min(n, max(FEWEST, CACHED // (m + 2 * thetas.size // m) // 16 * 16))
    shares = np.array_split(range(-(-n // size)), os.cpu_count() or 1)

    def of_share(blocks: np.ndarray) -> Any:
        return fetched(_by_blocks(rows, weights, thetas, blocks[0], blocks[-1] + 1, size))

    return jax.tree.map(lambda *parts: sum(parts), *on_threads(of_share, list(filter(len, shares))))


@jax.jit
def _at_once(rows: Rows, weights: Array, thetas: Array) -> tuple[Array, Array]:
    def slopes_at(weights: Array, theta: Array) -> Array:
        return rows._replace(weights=weights).slopes(rows.eta(theta))

    slopes = lax.optimization_barrier(jax.vmap(jax.vmap(slopes_at, (None, 0)))(weights, thetas))
    return rows.pulled(slopes.reshape(-1, len(rows.y))).reshape(thetas.shape), jnp.abs(slopes).sum(-1)


@partial(jax.jit, static_argnums=5)
def _by_blocks(rows: Rows, weights: Array, thetas: Array, first: Array, last: Array, size: int) -> tuple[Array, Array]:
    def add(block: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(block * size, len(rows.y) - size)
        is_new = start + jnp.arange(size) >= block * size  # the last block overlaps the one before
        *fields, own = (lax.dynamic_slice_in_dim(field, start, size, axis=-1) for field in (*rows[1:], weights))
        return jax.tree.map(jnp.add, totals, _at_once(Rows(rows.likelihood, *fields), own * is_new, thetas))

    return lax.fori_loop(first, last, add, (jnp.zeros_like(thetas), jnp.zeros_like(thetas[..., 0])))
