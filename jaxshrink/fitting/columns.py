"""``X`` as the solvers' columns (1 + p, n): the intercept's first, and the rest centred and divided by their sd."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxshrink.arrays import aligned, constant, fetched, namespace
from jaxshrink.inputs.problem import Arranged
from jaxshrink.solvers.batching import on_threads
from jaxshrink.solvers.designs import Columns, SparseColumns

WILD = 1e6  # a row of weight 0 is blanked where it lies this many times further out than any other
NARROW = 1e-4  # a training set with a smaller share of a column's sum of squares needs coordinates of its own
CACHED = 2**17  # entries that stay in cache through several passes
TILE = 2**7  # columns that are transposed together
FULL = 0.9  # a sparse column that is non-zero for more of the weight may be far from 0, and is centred in place


class Spread(NamedTuple):
    sd: Any  # 1 for a constant column
    constant: Any


def location_and_spread(values: Any, weights: Any, centred: bool) -> tuple[Any, Spread]:
    """The weighted mean of each column of ``values`` (n, p), or 0 if not ``centred``, and the spread about it."""
    xp, present = namespace(values, weights), (weights > 0)[:, None]
    # Measured from one of its own values, a constant column is exactly 0 and a distant origin costs no digits.
    reference = constant(row_of(values, xp.argmax(weights)) * centred)
    relative = values - reference
    # NumPy is several times slower under a mask, and twice as slow with a new array for each step.
    counted = relative if xp is np and present.all() else xp.where(present, relative, 0)
    reach = constant(np.maximum(counted.max(0), -counted.min(0)) if xp is np else abs(counted).max(0))
    is_constant = reach <= 4 * xp.finfo(values.dtype).eps * abs(reference)
    reach = xp.where(is_constant, 1, reach)
    relative /= reach
    relative = tamed(relative, present)
    shift = _weighted_sum(weights, relative) * centred
    relative -= shift
    relative **= 2
    variance = _weighted_sum(weights, relative)
    return reference + shift * reach, Spread(reach * xp.sqrt(xp.where(is_constant, 1, variance)), is_constant)


def row_of(values: Any, index: Any) -> Any:
    """``values[index]``. That would gather sharded rows, which a sum does not."""
    if namespace(values, index) is np or jax.device_count() == 1:
        return values[index]
    return jnp.sum(values, axis=0, where=(jnp.arange(len(values)) == index)[:, None])


def _weighted_sum(weights: Any, values: Any) -> Any:
    """XLA's product adds the rows one by one, which in float32 loses 0.5% over millions of them. Its sum does not."""
    return weights @ values if namespace(weights, values) is np else jnp.sum(weights[:, None] * values, axis=0)


def tamed(values: Any, present: Any, size: Any = 1) -> Any:
    """Rows of weight 0 keep their values if they can, so that the derivative in such a weight is right."""
    xp = namespace(values, present)
    return values if xp is np and present.all() else xp.where(present | (abs(values) < WILD * size), values, 0)


def standardized_columns(X: Any, weights: Any, centred: bool) -> tuple[Columns, Any, Spread]:
    """The columns, and what `location_and_spread` says of ``X`` (n, p), for ``weights`` (n,) that sum to 1."""
    if scipy.sparse.issparse(X):
        return _from_sparse(X, weights, centred)
    if isinstance(X, Arranged) and isinstance(X.values, np.ndarray):
        return _in_blocks(X, weights, centred)
    if isinstance(X, Arranged):
        X = jnp.pad(X.values[X.rows], ((0, X.shape[0] - len(X.rows)), (0, X.shape[1] - X.values.shape[1])))
    columns, *summary = _at_once(X, weights, centred)
    return columns, *fetched(summary)


def _scaled(X: Any, weights: Any, centred: bool) -> tuple[Any, Any, Spread]:
    """A NumPy ``X`` is overwritten."""
    centre, spread = location_and_spread(X, weights, centred)
    X -= constant(centre)
    X /= constant(namespace(centre).where(spread.constant, np.inf, spread.sd))
    return tamed(X, (weights > 0)[:, None]), constant(centre), spread


@partial(jax.jit, static_argnums=2)
def _at_once(X: jax.Array, weights: jax.Array, centred: bool) -> tuple[jax.Array, jax.Array, Spread]:
    scaled, centre, spread = _scaled(X, weights, centred)
    return jnp.pad(scaled.T, ((1, 0), (0, 0)), constant_values=centred), centre, spread


def _in_blocks(X: Arranged, weights: np.ndarray, centred: bool) -> tuple[jax.Array, np.ndarray, Spread]:
    """With one copy of ``X``, and nothing to compile."""
    (n, p), height, width = X.shape, len(X.rows), X.values.shape[1]
    columns = aligned((1 + p, n), X.values.dtype)
    columns[0], columns[1:, height:], columns[1 + width :] = centred, 0, 0
    given = columns[1:, :height]

    def transpose(rows: slice) -> None:
        for start in range(0, width, TILE):
            given[:width][start : start + TILE, rows] = X.values[X.rows[rows], start : start + TILE].T

    def scale(some: slice) -> tuple[np.ndarray, Spread]:
        scaled, centre, spread = _scaled(given[some].T, weights[:height], centred)
        given[some] = scaled.T
        return centre, spread

    _blockwise(transpose, height, max(2 * TILE, CACHED // p), n * p)
    summary = jax.tree.map(lambda *parts: np.concatenate(parts), *_blockwise(scale, p, -(-CACHED // n), n * p))
    return jax.device_put(columns), *summary


def _blockwise(function: Any, length: int, step: int, entries: int) -> list[Any]:
    blocks = [slice(start, start + step) for start in range(0, length, step)]
    return list(on_threads(function, blocks, entries > 8 * CACHED))


def _from_sparse(X: Any, weights: np.ndarray, centred: bool) -> tuple[SparseColumns, np.ndarray, Spread]:
    matrix = X.T.tocsr(copy=True)
    matrix.data *= weights[matrix.indices] > 0
    matrix.eliminate_zeros()
    reach = abs(matrix).max(axis=1).toarray().ravel()
    is_constant, reach = reach == 0, np.where(reach == 0, 1, reach)
    matrix.data /= np.repeat(reach, np.diff(matrix.indptr))
    mean = matrix @ weights * centred
    full = ((matrix != 0) @ weights > FULL) & centred
    sd = np.sqrt(np.where(is_constant | full, 1, matrix.power(2) @ weights - mean**2))
    centre, spread, shift = mean * reach, Spread(sd * reach, is_constant), ~full * mean / sd

    scaled, centre[full], (spread.sd[full], spread.constant[full]) = _scaled(X[:, full].toarray(), weights, centred)
    places = scipy.sparse.eye_array(len(full), dtype=X.dtype, format="csc")[:, full]
    matrix.data *= np.repeat(~full / sd, np.diff(matrix.indptr))
    matrix += places @ scipy.sparse.csr_array(scaled.T)
    matrix = scipy.sparse.vstack([scipy.sparse.csr_array((1, X.shape[0]), dtype=X.dtype), matrix], format="csr")
    return SparseColumns.of(matrix, np.pad(shift, (1, 0), constant_values=-int(centred))), centre, spread


def training_spreads(values: Any, weights: np.ndarray, folds: tuple[slice, ...], centred: bool) -> tuple[Spread, Any]:
    """The spread (F, m) of each row of ``values`` (m, n) in each lane, and whether it can be trusted (F,)."""
    values, starts = np.asarray(values), [fold.start for fold in folds]
    kept = np.arange(len(folds)) != np.arange(-1, len(folds))[:, None]
    share = kept @ np.add.reduceat(weights, starts)

    def survey(some: slice) -> np.ndarray:
        weighted = values[some] * weights
        total = np.add.reduceat(weighted, starts, axis=1)
        weighted *= values[some]
        return np.stack([total, np.add.reduceat(weighted, starts, axis=1)]) @ kept.T

    total, square = np.hstack(_blockwise(survey, len(values), -(-CACHED // len(weights)), values.size)).mT
    scatter = square - centred * total**2 / share[:, None]
    is_clear, is_constant = scatter > NARROW * square[0], np.zeros(total.shape, bool)
    unclear = np.flatnonzero(~is_clear.all(0))
    is_constant[:, unclear] = ~values[unclear].any(1)  # as padding is
    if len(unclear := unclear[~is_constant[0, unclear]]):
        owns = (values[unclear, fold][:, weights[fold] > 0] for fold in folds)
        lows, highs = np.stack([(own.min(1, initial=np.inf), own.max(1, initial=-np.inf)) for own in owns], axis=1)
        low, high = np.array([(lows[own].min(0), highs[own].max(0)) for own in kept]).swapaxes(0, 1)
        is_constant[:, unclear] = (low == high) & (centred | (high == 0))
    trusted = np.all(is_constant | is_clear, axis=1) & (share > NARROW)
    return Spread(np.sqrt(np.where(is_constant | ~(scatter > 0), 1, scatter / share[:, None])), is_constant), trusted
