"""A design as blocks of columns. Those of categoricals are sparse, so that many levels cost no more than few."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

BLOCK = 2**22  # entries: a design no larger is always dense
MOST_STORED = 0.25  # of a sparse design's entries; a fuller one would save little memory, and multiply slowly

Block = Any  # (n, m), a NumPy array or a SciPy sparse one


def joined(blocks: Sequence[Block], n: int) -> Block:
    """The design (n, p) in float64: a ``csr_array`` if it is large and mostly zeros, and otherwise dense."""
    entries = n * sum(block.shape[1] for block in blocks)
    # The size of a sparse block counts only what it stores.
    if entries <= BLOCK or sum(block.size for block in blocks) > MOST_STORED * entries:
        return np.hstack([np.empty((n, 0)), *map(dense, blocks)])
    X = scipy.sparse.hstack([_sparse(block) for block in blocks], format="csr", dtype=float)
    X.eliminate_zeros()
    X.sort_indices()
    return X


def interaction(first: Block, second: Block) -> Block:
    """Each column of ``first`` times each of ``second``, with those of ``first`` changing fastest."""
    (n, width), p = first.shape, first.shape[1] * second.shape[1]
    if not scipy.sparse.issparse(first) and not scipy.sparse.issparse(second):
        return (second[:, :, None] * first[:, None, :]).reshape(n, p)
    entries = _sparse(first).tocoo()
    partners = _sparse(second)[entries.row].tocoo()  # for each entry of the first, its row of the second
    own = partners.row
    places = entries.row[own], partners.col.astype(np.int64) * width + entries.col[own]
    return scipy.sparse.csr_array((entries.data[own] * partners.data, places), shape=(n, p))


def dense(block: Block) -> np.ndarray:
    return block.toarray() if scipy.sparse.issparse(block) else block


def _sparse(block: Block) -> scipy.sparse.csr_array:
    """The zeros of a dense block are kept, so that 0 times an infinity is still NaN, and is refused."""
    if scipy.sparse.issparse(block):
        return scipy.sparse.csr_array(block)
    n, m = block.shape
    return scipy.sparse.csr_array((block.ravel(), np.tile(np.arange(m), n), m * np.arange(n + 1)), shape=(n, m))
