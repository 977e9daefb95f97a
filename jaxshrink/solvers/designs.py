"""The standardised columns (m, n), as the solvers use them: ``@`` on either side, an index, `gram` and `squares`.

They are an array, whose n rows may be sharded over devices, or `SparseColumns`. Nothing here slices or factors
sharded rows, so only sums over them pass between devices.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import iadd
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxshrink.arrays import is_traced, local, stacked
from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.jagged import Jagged

WORKSPACE = 2**24  # the most entries in a temporary copy of some columns
LONG = 2048  # rows past which a running sum in float32 may be out by more than the certificate allows
STRIP = 128  # rows in each running sum from there on


def inner(values: Array, vector: Array) -> Array:
    """``values @ vector``. XLA hands a long sum to its threads, which takes longer than a product of two rows."""
    return (jnp.stack([values, values]) @ vector)[0] if values.ndim == 1 else values @ vector


class SparseColumns(PyTree):
    """A sparse matrix (m, n) less ``shift[:, None]``, which centres it and is never subtracted in place."""

    by_column: Jagged
    by_row: Jagged  # of the transpose
    shift: Array  # (m,)
    shape: tuple[int, int] = static()

    __array_ufunc__ = None  # so that NumPy leaves `theta @ columns` to this class

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array, shift: np.ndarray) -> Self:
        matrix.eliminate_zeros()
        return cls(Jagged.of(matrix), Jagged.of(matrix.T.tocsr()), shift, matrix.shape)  # type: ignore[arg-type]

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        return self.by_column.in_scipy(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Self:
        """Some of the columns. The result's size depends on which, so their values must be visible."""
        index = np.arange(len(self))[index]
        return self.of(self.matrix[index], np.asarray(self.shift)[index])

    @jax.jit
    def __matmul__(self, values: Array) -> Array:
        return self.by_column.times(values, len(self)) - jnp.tensordot(
            self.shift, inner(values.T, jnp.ones(len(values), values.dtype)).T, 0
        )

    @jax.jit
    def __rmatmul__(self, theta: Array) -> Array:
        return self.by_row.times(theta.T, self.shape[1]).T - inner(theta, self.shift)[..., None]


Columns = Any  # an array or `SparseColumns`


def product(thetas: Any, columns: Columns) -> Any:
    """``thetas @ columns`` for many fits at once. NumPy skips the columns that none uses."""
    values = columns.matrix if isinstance(columns, SparseColumns) else local(columns)
    if isinstance(values, Array) or isinstance(thetas, Array):
        return thetas @ columns
    flat = thetas.reshape(math.prod(thetas.shape[:-1]), thetas.shape[-1])
    used = np.flatnonzero((flat != 0).any(0))
    is_few = 2 * len(used) < values.shape[0] and len(used) * values.size <= WORKSPACE * values.shape[0]
    eta = flat[:, used] @ values[used] if is_few else flat @ values
    if isinstance(columns, SparseColumns):
        eta -= (flat @ np.asarray(columns.shift))[:, None]
    return eta.reshape(*thetas.shape[:-1], values.shape[1])


def loses_digits(columns: Columns) -> bool:
    """Whether to sum `by_strips`. On a CPU, XLA's product adds its terms one by one. Sharded rows cannot be cut."""
    is_long = isinstance(columns, Array) and columns.dtype == jnp.float32 and columns.shape[1] > LONG
    return is_long and jax.default_backend() == "cpu" and jax.device_count() == 1


def by_strips(columns: Array, by_row: Array) -> Array:
    """``by_row @ columns.T`` (..., m), as a sum of short products."""

    def of_strip(is_new: Array, columns: Array, by_row: Array) -> Array:
        return (columns @ jnp.where(is_new, by_row, 0).T).T

    return summed_in_blocks(of_strip, (columns, by_row), 0, columns.shape[1], STRIP)


def summed_in_blocks(term: Callable[..., Any], arrays: Sequence[Array], start: Any, stop: Any, size: int) -> Any:
    """The sum of ``term(is_new, *blocks)`` over blocks of ``arrays`` (..., n), from row ``start`` to ``stop``.

    Every block has ``size`` rows, of which only those that are new count. In float32 the sum is Kahan's.
    """

    def of_block(block: Array | int) -> Any:
        first = start + block * size
        index = jnp.minimum(first, arrays[0].shape[-1] - size) + jnp.arange(size)
        blocks = (lax.dynamic_slice_in_dim(array, first, size, axis=-1) for array in arrays)
        return term((first <= index) & (index < stop), *blocks)

    def add(block: Array, sums: tuple[Any, Any]) -> tuple[Any, Any]:
        totals, excess = sums
        if arrays[0].dtype != jnp.float32:
            return jax.tree.map(jnp.add, totals, of_block(block)), excess
        terms = jax.tree.map(jnp.subtract, of_block(block), excess)
        return jax.tree.map(jnp.add, totals, terms), jax.tree.map(lambda old, new: old + new - old - new, totals, terms)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, 0))
    return lax.fori_loop(0, -(-(stop - start) // size), add, (zeros, zeros))[0]


def gram(columns: Columns, weights: Any, precision: Any = None) -> Any:
    """The weighted products (m, m) of ``columns`` (m, n). NumPy may work them out in a lesser ``precision``."""
    (m, n), is_sparse = columns.shape, isinstance(columns, SparseColumns)
    if not is_traced(columns, weights):
        if isinstance(columns, SparseColumns):
            matrix, shift = columns.matrix, np.asarray(columns.shift)
            cross = np.outer(matrix @ weights - weights.sum() * shift / 2, shift)
            return (matrix * weights @ matrix.T).toarray() - cross - cross.T
        if isinstance(values := local(columns), np.ndarray):
            return _symmetric(values, np.asarray(weights, precision)).astype(weights.dtype, copy=False)
    return _by_blocks(columns, weights, min(m, 16 if is_sparse else max(32, WORKSPACE // n)))


def class_gram(columns: Columns, weights: Any, precision: Any = None) -> Any:
    """`gram` for ``weights`` (n,); for symmetric ``weights`` (K, K, n), the matrix (K m, K m) of each pair's `gram`."""
    if weights.ndim == 1:
        return gram(columns, weights, precision)
    pairs, place = np.triu_indices(len(weights)), np.zeros(weights.shape[:2], int)
    place[pairs] = place.T[pairs] = range(len(pairs[0]))
    of_pair = partial(gram, columns, precision=precision)
    blocks = lax.map(of_pair, weights[pairs]) if is_traced(weights) else stacked(list(map(of_pair, weights[pairs])))
    return blocks[place].swapaxes(1, 2).reshape(len(weights) * len(columns), -1)


def _symmetric(columns: np.ndarray, weights: np.ndarray) -> Any:
    """NumPy halves the work when it multiplies a matrix by its own transpose."""
    if np.all(weights == weights[0]):
        return weights[0] * (columns @ columns.T)
    if weights.min() < 0:
        gains = _symmetric(columns, np.maximum(weights, 0)) if weights.max() > 0 else 0
        return gains - _symmetric(columns, np.maximum(-weights, 0))
    count = 1 + columns.size // WORKSPACE
    blocks = zip(np.array_split(columns, count, axis=1), np.array_split(np.sqrt(weights), count), strict=True)
    rooted = (np.multiply(block, roots, dtype=weights.dtype) for block, roots in blocks)
    return reduce(iadd, (block @ block.T for block in rooted))


@partial(jax.jit, static_argnums=2)
def _by_blocks(columns: Columns, weights: Array, size: int) -> Array:
    m = len(columns)

    def products(start: Any) -> Array:
        if isinstance(columns, SparseColumns):
            block = (start + jnp.arange(size)[:, None] == jnp.arange(m)).astype(weights.dtype) @ columns
        else:
            block = lax.dynamic_slice_in_dim(columns, start, size)
        return (columns @ (block * weights).T).T

    def fill(k: Array, matrix: Array) -> Array:
        start = jnp.minimum(k * size, m - size)
        return lax.dynamic_update_slice_in_dim(matrix, products(start), start, 0)

    return products(0) if size == m else lax.fori_loop(0, -(-m // size), fill, jnp.zeros((m, m), weights.dtype))


def squares(columns: Columns, weights: Array) -> Array:
    """The diagonal (..., m) of `gram`, for ``weights`` (..., n)."""
    if not isinstance(columns, SparseColumns):
        return jnp.sum(weights[..., None, :] * columns**2, axis=-1)
    shift = columns.shift
    changes = columns.by_column.times(weights.T, len(columns), lambda value, row: value * (value - 2 * shift[row]))
    return changes.T + shift**2 * weights.sum(-1, keepdims=True)
