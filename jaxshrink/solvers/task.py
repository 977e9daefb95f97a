"""What the solvers are given: standardised rows, and the fits to make on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.losses import Moments, Rows
from jaxshrink.solvers.penalty import Penalty


class Lane(NamedTuple):
    """One weighting of the rows: all of them, or a fold's training set."""

    weights: Array  # (n,), summing to 1
    penalty: Penalty
    start: Array  # (R, m) or (1, K, m)
    moments: Moments | None = None  # where they were formed for all lanes at once


class Blocks(PyTree):
    """The folds of rows that are sorted by fold."""

    labels: Array  # (n,), from 0
    starts: Array  # (folds,)
    size: int = static()  # no fold has more rows

    def map(self, function: Callable[..., Any], weights: Array, *arrays: Array) -> Any:
        """``function(weights, *arrays)`` on each fold's own rows, which are on the last axis."""

        def on_fold(fold: Array) -> Any:
            def window(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(array, self.starts[fold], self.size, axis=-1)

            return function(jnp.where(window(self.labels) == fold, window(weights), 0), *map(window, arrays))

        return lax.map(on_fold, jnp.arange(len(self.starts)))

    def training_means(self, function: Callable[..., Any], weights: Array, *arrays: Array) -> Any:
        """Weighted sums over all rows and then over each training set, per unit weight, reading the rows once."""
        sums, totals = self.map(lambda weights, *arrays: (function(weights, *arrays), weights.sum()), weights, *arrays)

        def complement(own: Array) -> Array:
            return own.sum(0) - jnp.concatenate([jnp.zeros_like(own[:1]), own])

        return jax.tree.map(lambda own: complement(own) / complement(totals).reshape(-1, *[1] * (own.ndim - 1)), sums)


class Task(NamedTuple):
    """Fits of R responses in F lanes. The first lane is all the rows, and any others are the folds of ``blocks``."""

    rows: Rows  # y is (R, n)
    lanes: Lane  # with a leading axis F
    resolution: Array  # (m,), the rounding error in each standardised column
    blocks: Blocks | None = None
