"""A symmetric matrix that takes many updates of rank one. Rewriting a large one is the cost, so it saves them up."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.arrays import namespace

SMALL = 64  # rows up to which an update is made at once
LARGE = 400  # rows from which a matrix no longer stays in a core's cache
SAVED = 64  # updates that are saved up, and fewer in a small matrix
STRIDE = 8  # rows that `symmetric_product` adds in one pass


def symmetric_product(matrix: Array, vector: Array) -> Array:
    """``matrix @ vector``. Reading a large matrix is the cost on a CPU, so there the rows that meet a 0 are skipped."""

    def skipping() -> Array:
        order = lax.top_k((vector != 0).astype(jnp.float32), len(vector))[1]
        values, order = (jnp.pad(part, (0, STRIDE)) for part in (vector[order], order))

        def add(step: Array, total: Array) -> Array:
            own = zip(*(lax.dynamic_slice_in_dim(part, STRIDE * step, STRIDE) for part in (values, order)), strict=True)
            return total + sum(value * matrix[row] for value, row in own)

        return lax.fori_loop(0, -(-jnp.count_nonzero(vector) // STRIDE), add, jnp.zeros_like(vector))

    if len(matrix) < LARGE:
        return matrix @ vector
    return lax.platform_dependent(cpu=skipping, default=lambda: matrix @ vector)


class Updated(NamedTuple):
    """The matrix ``base - rows' diag(weights) rows``. It works in its own precision, whatever it is given."""

    base: Array  # (M, M)
    rows: Array  # (S, M), with S = 0 where updates are made at once
    weights: Array  # (S,), 0 from `used` on
    used: Array

    @classmethod
    def of(cls, matrix: Any) -> Self:
        xp, size = namespace(matrix), len(matrix)
        rows = xp.zeros((min(SAVED, size // 4) * (size > SMALL), size), matrix.dtype)
        return cls(matrix, rows, xp.zeros(len(rows), matrix.dtype), xp.int32(0))

    def __matmul__(self, vector: Array) -> Array:
        vector = vector.astype(self.base.dtype)
        return symmetric_product(self.base, vector) - (self.rows @ vector * self.weights) @ self.rows

    def diagonal(self) -> Array:
        return jnp.diagonal(self.base) - self.weights @ self.rows**2

    def row(self, index: Array) -> Array:
        return self.base[index] - (self.rows[:, index] * self.weights) @ self.rows

    @property
    def has_room(self) -> Array:
        return self.used < max(len(self.rows), 1)

    def with_room(self) -> Self:
        """The same matrix, ready for `less`."""

        def made(own: Self) -> Self:
            base = own.base - (own.rows.T * own.weights) @ own.rows
            return own._replace(base=base, weights=jnp.zeros_like(own.weights), used=0 * own.used)

        # XLA would copy the matrix for a branch, and does not for a loop.
        return lax.while_loop(lambda own: ~own.has_room, made, self) if len(self.rows) else self

    def less(self, row: Array, weight: Array) -> Self:
        """Less ``weight`` times the outer product of ``row`` (M,)."""
        row, weight = row.astype(self.base.dtype), weight.astype(self.base.dtype)
        if not len(self.rows):
            return self._replace(base=self.base - weight * row[:, None] * row)
        rows, weights = (
            lax.dynamic_update_index_in_dim(saved, new, self.used, 0)
            for saved, new in ((self.rows, row), (self.weights, weight))
        )
        return self._replace(rows=rows, weights=weights, used=self.used + 1)
