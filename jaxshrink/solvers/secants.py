"""How the shortcuts step on a stale Hessian: they scale it by one number, and mend it with the last few steps."""

import jax.numpy as jnp
from jax import Array

RECOIL = 3  # the factor by which a step that is rejected stiffens the Hessian


def best_mix(steps: Array, changes: Array, residual: Array) -> Array:
    """The weights (2,) of the mix of ``steps`` (2, M) that best stands in for the next, as in Anderson's method.

    ``changes`` (2, M) is what each did to the gradient, and ``residual`` (M,) is what the next is to remove.
    """
    (a, b), (c, d) = jnp.sum(steps[:, None] * changes, axis=-1)
    first, second = -jnp.sum(steps * residual, axis=-1)
    # Cramer's rule, with a little ridge, and without any step along which the objective does not curve up.
    first, second, b, c = first * (a > 0), second * (d > 0), b * (a > 0) * (d > 0), c * (a > 0) * (d > 0)
    a, d = (jnp.where(bend > 0, 1.001 * bend, 1) for bend in (a, d))
    return jnp.stack([first / a - b / a * (second / d), second / d - c / d * (first / a)]) / (1 - b / a * (c / d))


def stiffened(stiffness: Array, bend: Array, modelled: Array) -> Array:
    """The true Hessian over the stale one, after a step along which they gave ``bend`` and ``modelled``."""
    ratio = bend / modelled / stiffness
    return stiffness * jnp.where(ratio > 0, jnp.clip(ratio, 0.5, 2), 1)
