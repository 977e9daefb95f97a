"""Newton's quadratic model, known only by its products: for group norms, and for Hessians too large to form."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.solvers.designs import inner
from jaxshrink.solvers.losses import Loss, Rows
from jaxshrink.solvers.penalty import Penalty

Operator = Callable[[Array], Array]

FORCING = 1e-3  # the share of the violation that a Newton step may leave
LOOSE = 0.03  # the same where the prior holds every column, so that no flat direction has to be resolved
PASSES = 30  # sets of free parameters that one step may try


def conjugate_gradients(
    product: Operator, target: Array, precondition: Operator, tol: Array | float, dtype: Any = None
) -> tuple[Array, Array]:
    """Solve ``product(x) = target`` to the relative ``tol``. Returns ``x``, and whether it got there.

    It stops at a direction of negative curvature, so ``x`` always descends. Its own vectors may have another ``dtype``.
    """
    size = jnp.maximum(jnp.abs(target).max(), jnp.finfo(target.dtype).tiny)  # squares must not underflow

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, error, convex, count = state
        return (error > tol**2 * initial) & convex & (count < min(10 * target.size + 50, 5000))

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, error, _, count = state
        image = product(direction.astype(size.dtype)).astype(x.dtype)
        curvature = inner(direction.ravel(), image.ravel())
        length = jnp.where(curvature > 0, error / curvature, count == 0)
        residual = residual - length * image
        smoothed = precondition(residual).astype(x.dtype)
        new_error = inner(residual.ravel(), smoothed.ravel())
        direction, x = smoothed + new_error / error * direction, x + length * direction
        return x, residual, direction, new_error, curvature > 0, count + 1

    target = (target / size).astype(dtype or target.dtype)
    direction = precondition(target).astype(target.dtype)
    initial = jnp.vdot(target, direction)
    start: tuple[Array, ...] = jnp.zeros_like(target), target, direction, initial, jnp.array(True), jnp.int32(0)
    x, _, _, error, _, _ = lax.while_loop(unfinished, iterate, start)
    return x * size, error <= tol**2 * initial


class _Pass(NamedTuple):
    trial: Array
    slope: Array  # the gradient there of the model's smooth part
    steepest: Array
    free: Array
    urge: Array  # the worst violation among the free parameters, over the slack
    best: Array  # the trial at which the model has been least
    least: Array
    passes: Array


class MatrixFree(NamedTuple):
    """The objective's Hessian at the current ``theta``. The methods are those of `Factored`."""

    diagonal: Array  # roughly, to precondition and to damp
    caution: Array
    last_step: Array

    @classmethod
    def blank(cls, theta: Array) -> Self:
        return cls(jnp.ones_like(theta), jnp.zeros((), theta.dtype), jnp.zeros_like(theta))

    @classmethod
    def at(cls, loss: Loss, penalty: Penalty, theta: Array, lam: Array, caution: Array) -> Self:
        diagonal = loss.diagonal(theta) + lam * penalty.diagonal()
        return cls(jnp.where(diagonal > 0, diagonal, 1), caution, jnp.zeros_like(theta))

    @property
    def dtype(self) -> Any:
        """That of the conjugate gradients."""
        return self.diagonal.dtype

    @property
    def damping(self) -> Array:
        return jnp.maximum(self.caution, 1) * jnp.finfo(self.diagonal.dtype).eps ** 0.75

    def _operator(self, loss: Loss, penalty: Penalty, theta: Array, lam: Array) -> Operator:
        """The damped Hessian of the objective's smooth part."""
        of_loss = self._of_loss(loss, theta)
        of_prior = jax.linearize(lambda theta: jax.grad(penalty.smooth)(theta, lam), theta)[1]
        return lambda v: of_loss(v) + of_prior(v) + self.damping * self.diagonal * v

    @staticmethod
    def _of_loss(loss: Loss, theta: Array) -> Operator:
        return jax.linearize(loss.gradient, theta)[1]

    def minimize(
        self, loss: Loss | None, penalty: Penalty, theta: Array, gradient: Array, lam: Array, slack: Array
    ) -> tuple[Self, Array]:
        """Each pass solves for the free parameters, and stops those that cross a kink or a limit."""
        assert loss is not None
        hessian, slopes = self._operator(loss, penalty, theta, lam), penalty.slopes(lam)
        is_easy = (self.caution <= 1) & ~penalty.unpenalized(lam)[1:].any() & penalty.has_corners

        def standing(trial: Array, slope: Array, best: Array, least: Array, count: Array) -> _Pass:
            change = jnp.sum((gradient + slope) * (trial - theta)) / 2 + penalty.rough_change(theta, trial, lam)
            is_best, steepest = change <= least, penalty.steepest(trial, slope, lam)
            # Nothing enters until the model is back down, and then only the strongest violators, as correlated ones
            # would all be thrown out again.
            moving, urge = penalty.moving(trial, lam), penalty.norms(steepest / slack)
            bar = jnp.maximum(1, jnp.where(moving, 0, urge).max() / 4)
            # Most of a violation no larger than the active parameters' own will go once they have moved.
            bar = jnp.maximum(bar, jnp.where(is_easy & (penalty.groups is None), 0, jnp.where(moving, urge, 0).max()))
            free = moving | (is_best & ~penalty.pinned & (urge > bar))
            best, least = jnp.where(is_best, trial, best), jnp.where(is_best, change, least)
            return _Pass(trial, slope, steepest, free, jnp.where(free, urge, 0).max(), best, least, count)

        def advance(state: _Pass) -> _Pass:
            # While the free set is still changing, an accurate solve would be wasted.
            is_changing = jnp.any(state.free & ~penalty.moving(state.trial, lam))
            rough = jnp.where(is_easy & is_changing, 0.1 ** (1 + state.passes // 2), 0)
            forcing = jnp.maximum(jnp.minimum(goal / state.urge / 2, 0.3), rough)
            forcing = jnp.where(is_easy, forcing, FORCING)
            trial = self._solved(hessian, penalty, state, lam, slopes, forcing)
            size = jnp.abs(trial - theta).max() + jnp.finfo(theta.dtype).tiny  # which float32 may not be able to hold
            slope = gradient + size * hessian((trial - theta) / size)
            return standing(trial, slope, state.best, state.least, state.passes + 1)

        def unfinished(state: _Pass) -> Array:
            return (state.passes == 0) | ((state.urge > goal) & (state.passes < (PASSES if penalty.has_corners else 1)))

        start = standing(theta, gradient, theta, jnp.zeros_like(lam), jnp.int32(0))
        goal = jnp.maximum(start.urge * jnp.where(is_easy, LOOSE, 10 * FORCING), 6)  # the tolerance is 8 slacks
        end = lax.while_loop(unfinished, advance, start)
        trial = jnp.where(end.least < 0, end.best, end.trial)
        return self._replace(last_step=trial - theta), trial

    def _solved(
        self, hessian: Operator, penalty: Penalty, state: _Pass, lam: Array, slopes: Array, forcing: Array
    ) -> Array:
        """The model's minimiser over the free parameters, held back at kinks and limits."""
        origin, metric = state.trial, jnp.where(slopes > 0, slopes / lam, 1)
        heading = jnp.where(penalty.norms(origin) > 0, origin, -state.steepest / metric**2)
        diagonal, curvature = self.diagonal, hessian

        def project(v: Array) -> Array:
            if penalty.groups is not None:
                v = jnp.where(on_ray, ray * penalty.group_sums(ray * v), v)
            return jnp.where(state.free, v, 0)

        if penalty.groups is not None:
            # A group leaves its kink along one ray, on which its norm is linear. Elsewhere the norm is curved.
            sizes = penalty.norms(metric * origin)
            on_ray = state.free & (slopes > 0) & (sizes == 0)
            ray = heading / jnp.where(on_ray, penalty.norms(heading), 1)
            bend = jax.linearize(lambda at: jax.grad(penalty.rough)(at, lam), origin)[1]
            diagonal, curvature = (
                diagonal + jnp.where(sizes > 0, slopes * metric / sizes, 0),
                lambda v: hessian(v) + bend(v),
            )

        target, inverse = -project(state.steepest), (1 / diagonal).astype(self.dtype)
        step, _ = conjugate_gradients(
            lambda v: project(curvature(v)), target, lambda v: project(v * inverse), forcing, self.dtype
        )
        crossed = (slopes > 0) & (penalty.group_sums(metric**2 * heading * (origin + step)) < 0)
        return jnp.clip(jnp.where(crossed, 0, origin + step), penalty.lower, penalty.upper)

    def next_step(self, gradient: Array) -> Array:
        """The last step stands in for the next, which would cost as much to find as to take."""
        return self.last_step

    def undetermined(self, loss: Loss, penalty: Penalty, theta: Array, lam: Array, among: Array) -> Array:
        """Probes the inverse Hessian, which is as large as the damping allows along a flat direction."""

        def probed() -> Array:
            hessian, root = self._operator(loss, penalty, theta, lam), jnp.sqrt(self.diagonal)
            free = among.any() & (among | (jnp.arange(len(among)) == 0)) & penalty.moving(theta, lam)
            probe = free * jax.random.normal(jax.random.key(0), theta.shape, theta.dtype)
            response, _ = conjugate_gradients(lambda v: free * hessian(v / root) / root, probe, lambda v: v, FORCING)
            return jnp.abs(response).max() * self.damping > 0.003

        return lax.cond(among.any(), probed, lambda: jnp.array(False))


class Coarse(MatrixFree):
    """The same with its products in float32. They only steer the steps, so the gradients still decide the answer."""

    dtype = jnp.float32

    @staticmethod
    def _of_loss(loss: Loss, theta: Array) -> Operator:
        assert isinstance(loss, Rows)
        columns = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == theta.dtype else x, loss.columns)
        eta = loss.eta(theta)
        by_row: Operator
        if eta.ndim == 1:  # each product would otherwise go through all the steps of the derivative
            by_row = partial(jnp.multiply, lax.optimization_barrier(loss.curvatures(eta).astype(jnp.float32)))
        else:
            by_row = jax.linearize(loss.slopes, eta)[1]

        def product(v: Array) -> Array:
            changes = by_row((v.astype(jnp.float32) @ columns).astype(v.dtype)).astype(jnp.float32)
            # The barriers keep XLA from turning the product round, which would be slower.
            return lax.optimization_barrier(columns @ lax.optimization_barrier(changes.T)).T.astype(v.dtype)

        return product
