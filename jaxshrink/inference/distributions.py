"""Student's t and the normal, which is ``df=None``, in a form that is differentiable in the degrees of freedom too.

Those depend on ``lam`` and the weights, and JAX's incomplete beta function has no derivative in them. Craig's formula
has, and keeps its digits far into the tail:

    P(|T| > t) = 1/pi * integral of (1 + t^2 (1 + exp(2 s)) / df)^(-df / 2) / cosh(s) over the line.
"""

from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxshrink.arrays import namespace

STEP = 1 / 8  # the trapezoid rule's error is about exp(-pi**2 / (2 * STEP))
NEWTON_STEPS = 6


def _tail_and_slope(t: Any, df: Any) -> tuple[Any, Any]:
    """``P(|T| > |t|)``, and its derivative in ``log(t)``."""
    xp, reach = namespace(t, df), 4 - np.log(np.finfo(t.dtype).eps)
    s = np.arange(-reach, reach, STEP, dtype=float)
    widths = (STEP / np.pi / np.cosh(s)).astype(t.dtype)
    largest = np.finfo(t.dtype).max ** 0.9 * np.exp(-2 * reach)  # so that no square overflows
    squares = xp.minimum(t[..., None] ** 2, largest) * (1 + np.exp(2 * s)).astype(t.dtype)
    if df is None:
        heights = xp.exp(-squares / 2)
        return heights @ widths, -(heights * squares) @ widths
    df = df[..., None]
    heights = xp.exp(-df / 2 * xp.log1p(squares / df))
    return heights @ widths, -(heights * squares / (1 + squares / df)) @ widths


def two_sided_p(statistic: Any, df: Any) -> Any:
    """``P(|T| > |statistic|)``."""
    return namespace(statistic, df).minimum(_tail_and_slope(statistic, df)[0], 1)


def critical_value(level: float, df: Any) -> Any:
    """The ``t`` at which ``P(|T| < t) = level``."""
    normal = -float(ndtri((1 - level) / 2))
    if df is None:
        return normal
    xp = namespace(df)
    t = xp.full_like(df, normal)
    for _ in range(NEWTON_STEPS):  # on log scales, where the tail is concave and nearly straight
        tail, slope = _tail_and_slope(t, df)
        t = t * xp.exp(-xp.log(tail / (1 - level)) * tail / slope)
    return t
