"""A sparse matrix laid out for XLA, which gathers several times faster than it scatters.

Its rows are cut into pieces and sorted by length. Pieces of about one length lie side by side in a band, so a product
runs down each band with gathers alone, and scatters only the pieces' sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxshrink.arrays import aligned

PIECE = 32  # the most entries in a piece
BAND = 1024  # pieces in a band
STEP = 4  # entries that a product takes from each piece at once


class Jagged(NamedTuple):
    """The arrays are padded, so that matrices of about one size share compiled code."""

    row: Any  # (bands, BAND), of each piece
    column: Any  # (steps, STEP, BAND)
    value: Any  # (steps, STEP, BAND), 0 past the end of a piece
    starts: Any  # (bands + 1,), each band's first step
    bands: Any  # how many are used

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> Self:
        counts = -(-np.diff(matrix.indptr) // PIECE)
        rows = np.repeat(np.arange(len(counts)), counts)
        firsts = matrix.indptr[rows] + PIECE * (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows])
        lengths = np.diff(firsts, append=matrix.nnz)
        order = np.argsort(-lengths.astype(np.int8), kind="stable")
        starts = np.append(0, np.cumsum(-(-lengths[order[::BAND]] // STEP)))
        steps = 2 * max(64, 4 ** -(-int(starts[-1] // 2).bit_length() // 2))

        tops = np.empty_like(firsts)
        tops[order] = np.add.outer(STEP * BAND * starts[:-1], np.arange(BAND)).ravel()[: len(order)]
        places = np.repeat(tops - BAND * firsts, lengths) + np.arange(0, BAND * matrix.nnz, BAND)

        def laid_out(entries: np.ndarray, places: Any, *shape: int) -> np.ndarray:
            slots = aligned(shape, entries.dtype)
            slots[:], slots.ravel()[places] = 0, entries
            return slots

        index = np.uint16 if max(matrix.shape) < 2**16 else np.uint32  # reading the entries is the cost
        row = laid_out(rows[order].astype(index), slice(len(rows)), steps, BAND)
        column, value = (
            laid_out(own, places, steps, STEP, BAND) for own in (matrix.indices.astype(index), matrix.data)
        )
        bands, starts = np.int32(len(starts) - 1), laid_out(starts.astype(np.int32), slice(len(starts)), steps + 1)
        return jax.device_put(cls(row, column, value, starts, bands))

    def in_scipy(self, shape: tuple[int, int]) -> scipy.sparse.csr_array:
        row, column, value, starts = map(np.asarray, self[:4])
        band = np.repeat(np.arange(int(self.bands)), np.diff(starts[: int(self.bands) + 1]))
        row, column, value = np.broadcast_arrays(row[band, None], column[: len(band)], value[: len(band)])
        stored = value != 0
        return scipy.sparse.csr_array((value[stored], (row[stored], column[stored])), shape)

    def times(self, vectors: Array, length: int, entry: Callable[[Array, Array], Array] = lambda x, _: x) -> Array:
        """The matrix, of ``length`` rows, times ``vectors`` (columns, ...), with each ``entry(value, row)``."""
        if vectors.ndim == 2 and (count := vectors.shape[1]) > 2 and count % 4:  # eight take half as long as five
            return self.times(jnp.pad(vectors, ((0, 0), (0, -count % 4))), length, entry)[:, :count]

        def add_band(band: Array, total: Array) -> Array:
            def add_step(step: Array, sums: Array) -> Array:
                column, value = self.column[step], entry(self.value[step], row)
                return sum(((value[k] * vectors.at[column[k]].get(**trusting).T).T for k in range(STEP)), start=sums)

            row, zeros = self.row[band], jnp.zeros((BAND, *vectors.shape[1:]), vectors.dtype)
            sums = lax.fori_loop(self.starts[band], self.starts[band + 1], add_step, zeros)
            return total.at[row].add(sums, **trusting)

        trusting: dict[str, Any] = {"mode": "promise_in_bounds"}
        return lax.fori_loop(0, self.bands, add_band, jnp.zeros((length, *vectors.shape[1:]), vectors.dtype))
