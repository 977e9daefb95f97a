"""Residuals and their products with the columns, in about twice the working precision.

Both are small differences of large terms, and their rounding is what limits the digits of least squares. Each number
is cut into slices so short that products of slices, and sums of those, are exact (Ozaki's scheme). That needs only
ordinary matrix products, and no reordering or fusing by a compiler can undo it.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxshrink.arrays import namespace


class Residuals(NamedTuple):
    """The residuals ``rough + rest``, each (n,), and ``pull = design' (weights * rough)`` (m,)."""

    rough: Any
    rest: Any
    pull: Any


def precise_residuals(design: Any, params: Any, y: Any, offset: Any, weights: Any) -> Residuals:
    """The residuals of ``y`` from ``design @ params + offset``, for ``design`` (n, m)."""
    xp, rough = namespace(design, params, y), y - offset - design @ params
    matrix = xp.column_stack([design, offset, rough, y])
    vector = xp.concatenate([-params, xp.asarray([-1, -1, 1], params.dtype)])
    bits = max(1, (np.finfo(matrix.dtype).nmant - 1 - max(matrix.shape).bit_length()) // 2)
    units = _power_of_two(abs(matrix).max(0))
    slices = _sliced(matrix / units, bits)
    pull = _product([part.T for part in slices], weights * rough, bits) * units
    return Residuals(rough, _product(slices, vector * units, bits), pull[: len(params)])


def _power_of_two(size: Any) -> Any:
    """The least one above ``size``. Dividing by it changes no digit."""
    xp = namespace(size)
    size = xp.where(size > 0, size, 1)
    return size / xp.frexp(size)[0]


def _sliced(values: Any, bits: int) -> list[Any]:
    """``values`` of size under 1 in three parts: the first ``bits`` binary places, the next ``bits``, and the rest."""
    xp, grid = namespace(values), 2.0**bits
    high = xp.round(values * grid) / grid
    rest = values - high
    middle = xp.round(rest * grid**2) / grid**2
    return [high, middle, rest - middle]


def _product(matrix: list[Any], vector: Any, bits: int) -> Any:
    """A sliced matrix times a vector. Only the last line rounds, and its terms are smaller by ``2 * bits`` places."""
    unit = _power_of_two(abs(vector).max())
    vector = vector / unit
    (A1, A2, A3), (v1, v2, v3) = matrix, _sliced(vector, bits)
    exact = A1 @ v1 + (A1 @ v2 + A2 @ v1)
    return (exact + (A1 @ v3 + A2 @ (v2 + v3) + A3 @ vector)) * unit
