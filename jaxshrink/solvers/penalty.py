"""The negative log-prior and the box limits as the solvers see them."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxshrink.arrays import namespace
from jaxshrink.objectives import group_norms
from jaxshrink.pytrees import PyTree, static


class Penalty(PyTree):
    """``lam * (theta' precision theta / 2 + curved(theta) + sum of each group's norm(l1 * theta))``, within limits.

    A part that is None is absent. With K classes, every part applies to each row of ``theta`` (K, m).
    """

    lower: Array  # (m,); equal limits pin a constant column, padding, or an intercept that is not wanted
    upper: Array  # (m,)
    l1: Array | None = None  # (m,)
    groups: Array | None = None  # (m,); None if every entry is its own group
    precision: Array | None = None  # (m,) if diagonal, else (m, m)
    curved: Any = None  # a user's smooth penalty, as a pytree that maps (m,) to ()
    boxed: bool = static(default=False)  # whether any limits do more than pin
    uniform: bool = static(default=True)  # whether it is known that no column is singled out as free
    centred: bool = static(default=False)  # whether to make unpenalised parameters sum to 0 over classes

    @property
    def has_corners(self) -> bool:
        """Whether the solution can sit on a kink or a limit."""
        return self.l1 is not None or self.boxed

    @property
    def is_diagonal(self) -> bool:
        """Whether the smooth part is a sum of squares."""
        return self.curved is None and (self.precision is None or self.precision.ndim == 1)

    @property
    def is_quadratic(self) -> bool:
        return not self.has_corners and self.curved is None

    @property
    def pinned(self) -> Array:
        return self.lower == self.upper

    def slopes(self, lam: Array | float) -> Array:
        """The weights (m,) of the norms at ``lam``."""
        return namespace(self.lower).zeros_like(self.lower) if self.l1 is None else lam * self.l1

    def diagonal(self) -> Array:
        """The diagonal (m,) of the precision."""
        if self.precision is None:
            return namespace(self.lower).zeros_like(self.lower)
        return self.precision if self.precision.ndim == 1 else self.precision.diagonal()

    def unpenalized(self, lam: Array | float) -> Array:
        """Which parameters (m,) the data alone must determine."""
        held: Any = (self.slopes(1) > 0) | (self.diagonal() > 0)
        if self.curved is not None:
            held = np.arange(len(held)) > 0
        return ~self.pinned & (~held | (lam == 0))

    def adrift(self, lam: Array | float) -> Array:
        """Which parameters (m,) could shift in all classes together at no cost, were they not `centred`."""
        return self.unpenalized(lam) & (self.lower == -np.inf) & (self.upper == np.inf) & self.centred

    def smooth(self, theta: Array, lam: Array) -> Array:
        """The differentiable part of the penalty."""
        total = jnp.zeros((), theta.dtype)
        if self.precision is not None:
            pull = theta * self.precision if self.precision.ndim == 1 else theta @ self.precision
            total += lam * jnp.sum(theta * pull) / 2
        if self.curved is not None:
            total += lam * jax.vmap(self.curved)(jnp.atleast_2d(theta)).sum()
        if self.centred:  # Picks one of many equally good solutions, and is 0 there.
            total += jnp.sum(self.adrift(lam) * theta.mean(0) ** 2) / 2
        return total

    def smooth_hessian(self, theta: Array, lam: Array) -> Array:
        """The Hessian of `smooth`, of shape (theta.size, theta.size)."""
        if self.is_diagonal and theta.ndim == 1:
            return jnp.diag(lam * self.diagonal())
        return jax.hessian(self.smooth)(theta, lam).reshape(theta.size, theta.size)

    def rough(self, theta: Array, lam: Array) -> Array:
        """The sum of norms."""
        return lam * group_norms(self.slopes(1) * theta, self.groups).sum()

    def rough_hessian(self, theta: Array, lam: Array) -> Array:
        """The Hessian of `rough`, of shape (theta.size, theta.size), to which a norm at its kink adds nothing."""
        assert self.groups is not None
        xp, l1 = namespace(self, theta), self.slopes(1)
        names = (self.groups + len(l1) * np.arange(theta.size // len(l1))[:, None]).ravel()  # each class has its own
        is_together = names == names[:, None]
        squares = is_together @ (l1 * theta).ravel() ** 2
        inverse = ((squares > 0) / xp.sqrt(xp.where(squares > 0, squares, 1))).reshape(theta.shape)
        across, direction = (lam * l1**2 * inverse).ravel(), (l1**2 * theta * inverse).ravel()
        return xp.diag(across) - is_together * xp.outer(lam * inverse.ravel() * direction, direction)

    def gradient(self, theta: Array, lam: Array) -> Array:
        """The gradient of both parts, to which a norm at its kink adds nothing."""
        return jax.grad(lambda theta: self.smooth(theta, lam) + self.rough(theta, lam))(theta)

    def rough_change(self, old: Array, new: Array, lam: Array) -> Array:
        """``rough(new) - rough(old)``, without the cancellation that would swamp a small step."""
        l1 = self.slopes(1)
        total = self.norms(l1 * old) + self.norms(l1 * new)
        return lam * jnp.sum(l1 * (new - old) * (l1 * (new + old) / jnp.where(total > 0, total, 1)))

    def group_sums(self, values: Array) -> Array:
        """For each entry of ``values``, the sum over its group."""
        if self.groups is None:
            return values
        return jnp.zeros_like(values).at[..., self.groups].add(values)[..., self.groups]

    def norms(self, values: Array) -> Array:
        """For each entry of ``values``, the norm of its group."""
        return abs(values) if self.groups is None else group_norms(values, self.groups)[..., self.groups]

    def moving(self, theta: Array, lam: Array | float) -> Array:
        """Which parameters are off every kink and limit, so that the objective is smooth in them."""
        on_kink = (self.slopes(lam) > 0) & (self.norms(theta) == 0)
        return (theta > self.lower) & (theta < self.upper) & ~on_kink

    def steepest(self, theta: Array, gradient: Array, lam: Array) -> Array:
        """The objective's smallest subgradient, given the ``gradient`` of its smooth part. It is 0 at a solution."""
        slopes = self.slopes(lam)
        if self.groups is None:
            return smallest_subgradient(theta, gradient, slopes, self.lower, self.upper)
        gradient = jnp.where(self.pinned, 0, gradient)
        excess = jnp.maximum(1 - 1 / self.norms(gradient / jnp.where(slopes > 0, slopes, 1)), 0)
        steepest = jnp.where(self.moving(theta, lam), gradient + jax.grad(self.rough)(theta, lam), excess * gradient)
        return jnp.where(self.pinned, 0, steepest)

    def take(self, index: Any) -> Self:
        """A diagonal penalty on some of the parameters, with any groups numbered anew."""
        taken = jax.tree.map(lambda part: part[index], self)
        if self.groups is None:
            return taken
        xp = namespace(taken.groups)
        return replace(taken, groups=xp.apply_along_axis(lambda own: xp.sort(own).searchsorted(own), -1, taken.groups))


def smallest_subgradient(theta: Array, gradient: Array, l1: Array, lower: Array, upper: Array) -> Array:
    """`Penalty.steepest` for ``sum(l1 * abs(theta))`` within limits."""
    rightward = jnp.where(theta < upper, gradient + jnp.where(theta >= 0, l1, -l1), 0)
    leftward = jnp.where(theta > lower, gradient + jnp.where(theta > 0, l1, -l1), 0)
    return jnp.minimum(rightward, 0) + jnp.maximum(leftward, 0)
