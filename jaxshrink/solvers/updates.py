"""A symmetric matrix that takes many low-rank updates. Rewriting a large one is the cost, so it saves them up."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.arrays import namespace

LARGE = 300  # rows from which a matrix no longer stays in a core's cache
SAVED = 64  # ranks that are saved up
SPELLED = 4  # ranks up to which a matrix product is mostly overhead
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
    """The matrix ``base - left' right``."""

    base: Array  # (M, M)
    left: Array  # (SAVED, M), or (0, M) where updates are made at once; 0 from row `used` on
    right: Array
    used: Array

    @classmethod
    def of(cls, matrix: Any) -> Self:
        xp = namespace(matrix)
        saved = xp.zeros((SAVED * (len(matrix) >= LARGE), len(matrix)), matrix.dtype)
        return cls(matrix, saved, saved, xp.int32(0))

    def __matmul__(self, vector: Array) -> Array:
        return symmetric_product(self.base, vector) - (self.right @ vector) @ self.left

    def diagonal(self) -> Array:
        return jnp.diagonal(self.base) - jnp.sum(self.left * self.right, axis=0)

    def rows(self, chosen: Array) -> Array:
        return self.base[chosen] - self.left[:, chosen].T @ self.right

    def with_room(self, rank: int) -> Self:
        """The same matrix, ready for `less`."""
        if not len(self.left):
            return self
        # XLA would copy the matrix for a branch, and does not for a loop.
        is_full, made = (lambda own: own.used + rank > SAVED), lambda own: own.of(own.base - own.left.T @ own.right)
        return lax.while_loop(is_full, made, self)

    def less(self, rows: Array, middle: Array, chosen: Array, diagonal: Array, rank: Array) -> Self:
        """Less ``rows' middle rows``, and less ``diagonal`` (B,) at the ``chosen`` (B,) places on the diagonal.

        ``middle`` (B, B) is 0 outside its first ``rank`` rows and columns.
        """
        if len(chosen) <= SPELLED and not len(self.left):  # so that it compiles to one pass
            solved = sum(column[:, None] * row for column, row in zip(middle, rows, strict=True))
            spread = sum(diagonal[:, None] * (chosen[:, None] == jnp.arange(len(self.base))))
            rows, solved, spread = lax.optimization_barrier((rows, solved, spread))
            base = self.base - sum(row[:, None] * other for row, other in zip(rows, solved, strict=True))
            return self._replace(base=base - jnp.where(jnp.eye(len(base), dtype=bool), spread, 0))
        if len(self.left):
            pairs = (self.left, rows), (self.right, middle @ rows)
            left, right = (lax.dynamic_update_slice_in_dim(saved, new, self.used, 0) for saved, new in pairs)
            self = self._replace(left=left, right=right, used=self.used + rank)
        else:
            self = self._replace(base=self.base - rows.T @ (middle @ rows))
        return self._replace(base=self.base.at[chosen, chosen].add(-diagonal, unique_indices=True))
