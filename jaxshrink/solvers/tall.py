"""The gradients of many fits on the same tall rows.

A CPU reads large columns once for both products. Each core takes its share of the rows, in blocks that stay in cache.
It skips the lane that leaves a block out and, early in a lasso's path, the columns that no fit uses.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, local
from jaxshrink.solvers.batching import CORES, on_threads
from jaxshrink.solvers.designs import summed_in_blocks
from jaxshrink.solvers.losses import Rows
from jaxshrink.solvers.task import Task

LARGE = 2**21  # entries in the columns, under which reading them twice costs less than the blocks do
CACHED = 3 * 2**14  # entries in a block's columns
UNSHARED = 2**13  # slopes in a block, past which XLA would hand some to a core that is already busy
FEWEST = 64  # rows in a block, whatever those say
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # bits, where the CPU has them; XLA stops at 256 by itself

Sums = tuple[Array, Array]  # the gradients (F, S, [K,] m), and the sizes (F, S, [K]) of their terms


def takes_blocks(rows: Rows) -> bool:
    return isinstance(local(rows.columns), np.ndarray) and rows.columns.size >= LARGE


def at_once(rows: Rows, weights: Array, thetas: Array) -> Sums:
    """The sums at ``thetas`` under ``weights`` (F, n)."""

    def slopes_at(weights: Array, theta: Array) -> Array:
        return rows._replace(weights=weights).slopes(rows.eta(theta))

    slopes = lax.optimization_barrier(jax.vmap(jax.vmap(slopes_at, (None, 0)))(weights, thetas))
    return rows.pulled(slopes.reshape(-1, len(rows.y))).reshape(thetas.shape), jnp.abs(slopes).sum(-1)


def in_blocks(task: Task, rows: Rows, width: int) -> Callable[[Array], Any]:
    """The same as a function of thetas, with ``width`` linear predictors in each lane of a ``task``.

    ``rows`` are the task's for one response, on the device.
    """
    (m, n), shares = rows.columns.shape, task.shares
    spans = np.array([(fold.start, fold.stop) for fold in task.folds] or [(0, n)])
    longest, most = int(np.diff(spans).max()), max(FEWEST, min(CACHED // m, UNSHARED // (len(spans) * width)))
    size = min(n, 8 * math.ceil(longest / math.ceil(longest / (most - most % 8)) / 8))  # a fold's last is nearly full
    by_core = [spans.clip(core * spans.max() // CORES, (core + 1) * spans.max() // CORES) for core in range(CORES)]

    def sums(thetas: Array) -> Any:
        is_idle = ~fetched(thetas).reshape(-1, m).any(0)
        used = np.argsort(is_idle, kind="stable")[: m // 4] if np.sum(~is_idle) <= m // 4 else None
        parts = on_threads(lambda own: fetched(_over_spans(rows, thetas, used, own, size)), by_core)
        return tuple((np.sum(part, 0).T / shares).T for part in zip(*parts, strict=True))

    return sums


@partial(jax.jit, static_argnums=4, compiler_options=WIDE_VECTORS)
def _over_spans(rows: Rows, thetas: Array, used: Array | None, spans: Array, size: int) -> Sums:
    """The sums over some of each fold's rows, which start and stop at ``spans`` (folds, 2)."""
    index = slice(None) if used is None else used

    def add(fold: Array, totals: Sums) -> Sums:
        lanes = jnp.arange(len(spans)) + (jnp.arange(len(spans)) > fold)  # all but the one that leaves it out
        theirs = lax.collapse(thetas[lanes], 0, 2)[..., index]

        # XLA runs a loop of up to eight operations on one thread, so the terms are summed over the rows after it.
        def of_block(is_new: Array, *fields: Array) -> Sums:
            block = Rows(rows.likelihood, *fields)
            eta = jax.vmap(block.take(index).eta)(theirs)
            slopes = jax.vmap(block._replace(weights=is_new * block.weights).slopes)(eta)
            slopes = lax.optimization_barrier(slopes.reshape(-1, size))
            return block.columns @ slopes.T, jnp.abs(slopes)

        pulls, terms = summed_in_blocks(of_block, rows[1:], spans[fold, 0], spans[fold, 1], size)
        sums = pulls.T, terms.sum(1)
        return jax.tree.map(lambda total, own: total.at[lanes].add(own.reshape(-1, *total.shape[1:])), totals, sums)

    return lax.fori_loop(0, len(spans), add, (jnp.zeros_like(thetas), jnp.zeros_like(thetas[..., 0])))
