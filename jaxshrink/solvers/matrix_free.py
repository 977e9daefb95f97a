"""Newton's quadratic model, known only by its products: for group norms, and for Hessians too large to form."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.solvers.losses import Loss
from jaxshrink.solvers.penalty import Penalty

Operator = Callable[[Array], Array]

FORCING = 1e-3  # the share of the gradient that a Newton step may leave
PASSES = 10  # times that one step is solved again, with those parameters fixed that crossed a kink or a limit


def conjugate_gradients(product: Operator, target: Array, precondition: Operator, tol: float) -> tuple[Array, Array]:
    """Solve ``product(x) = target`` to the relative ``tol``. Returns ``x``, and whether it got there.

    It stops at a direction of negative curvature, so ``x`` always descends.
    """
    size = jnp.maximum(jnp.abs(target).max(), jnp.finfo(target.dtype).tiny)  # squares must not underflow

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, error, convex, count = state
        return (error > tol**2 * initial) & convex & (count < min(10 * target.size + 50, 5000))

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, error, _, count = state
        image = product(direction)
        curvature = jnp.vdot(direction, image)
        length = jnp.where(curvature > 0, error / curvature, count == 0)
        residual = residual - length * image
        smoothed = precondition(residual)
        new_error = jnp.vdot(residual, smoothed)
        direction, x = smoothed + new_error / error * direction, x + length * direction
        return x, residual, direction, new_error, curvature > 0, count + 1

    target = target / size
    direction = precondition(target)
    initial = jnp.vdot(target, direction)
    start: tuple[Array, ...] = jnp.zeros_like(target), target, direction, initial, jnp.array(True), jnp.int32(0)
    x, _, _, error, _, _ = lax.while_loop(unfinished, iterate, start)
    return x * size, error <= tol**2 * initial


class MatrixFree(NamedTuple):
    """The objective's Hessian at the current ``theta``. The methods are those of `Factored`."""

    diagonal: Array  # roughly, to precondition and to damp
    damping: Array
    last_step: Array

    @classmethod
    def blank(cls, theta: Array) -> Self:
        return cls(jnp.ones_like(theta), jnp.zeros((), theta.dtype), jnp.zeros_like(theta))

    @classmethod
    def at(cls, loss: Loss, penalty: Penalty, theta: Array, lam: Array, caution: Array) -> Self:
        diagonal = loss.diagonal(theta) + lam * penalty.diagonal()
        diagonal = jnp.where(diagonal > 0, diagonal, 1)
        return cls(diagonal, jnp.maximum(caution, 1) * jnp.finfo(theta.dtype).eps ** 0.75, jnp.zeros_like(theta))

    def _operator(self, loss: Loss, penalty: Penalty, theta: Array, lam: Array) -> Operator:
        def gradient(theta: Array) -> Array:
            return loss.gradient(theta) + penalty.gradient(theta, lam)

        hessian = jax.linearize(gradient, theta)[1]
        return lambda v: hessian(v) + self.damping * self.diagonal * v

    def minimize(
        self, loss: Loss | None, penalty: Penalty, theta: Array, gradient: Array, lam: Array, slack: Array
    ) -> tuple[Self, Array]:
        assert loss is not None
        hessian, slopes = self._operator(loss, penalty, theta, lam), penalty.slopes(lam)
        steepest, moving = penalty.steepest(theta, gradient, lam), penalty.moving(theta, lam)
        # Only the strongest violators enter, as correlated ones would all be thrown out again.
        urge = jnp.where(moving, 0, penalty.norms(steepest / slack))
        entering = ~moving & ~penalty.pinned & (urge > jnp.maximum(1, urge.max() / 4))

        # A group leaves its kink along one ray, on which its norm is linear.
        metric = jnp.where(slopes > 0, slopes / lam, 1)
        grouped = (slopes > 0) & (penalty.groups is not None)
        on_ray = entering & grouped
        heading = jnp.where(penalty.norms(theta) > 0, theta, -steepest / metric**2)
        ray = heading / jnp.where(on_ray, penalty.norms(heading), 1)
        bend = jnp.where(moving & grouped, slopes * metric / penalty.norms(metric * theta), 0)

        def solve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            trial, free, _, count = state

            def project(v: Array) -> Array:
                return jnp.where(free, jnp.where(on_ray, ray * penalty.group_sums(ray * v), v), 0)

            fixed_step = jnp.where(free, 0, trial - theta)
            target = -project(steepest + hessian(fixed_step))
            step, _ = conjugate_gradients(
                lambda v: project(hessian(v)), target, lambda v: project(v / (self.diagonal + bend)), FORCING
            )
            wanted = jnp.where(free, theta + step, trial)
            crossed = (slopes > 0) & (penalty.group_sums(metric**2 * heading * wanted) < 0)
            trial = jnp.clip(jnp.where(crossed, 0, wanted), penalty.lower, penalty.upper)
            stopped = free & (jnp.abs(trial - wanted) > 0)
            return trial, free & ~stopped, stopped.any(), count + 1

        start: tuple[Array, ...] = theta, moving | entering, jnp.array(True), jnp.int32(0)
        trial = lax.while_loop(lambda state: state[2] & (state[3] < PASSES), solve, start)[0]
        return self._replace(last_step=trial - theta), trial

    def next_step(self, gradient: Array) -> Array:
        """The last step stands in for the next, which would cost as much to find as to take."""
        return self.last_step

    def undetermined(self, loss: Loss, penalty: Penalty, theta: Array, lam: Array, among: Array) -> Array:
        """Probes the inverse Hessian, which is as large as the damping allows along a flat direction."""
        hessian, root = self._operator(loss, penalty, theta, lam), jnp.sqrt(self.diagonal)
        free = among.any() & (among | (jnp.arange(len(among)) == 0)) & penalty.moving(theta, lam)
        probe = free * jax.random.normal(jax.random.key(0), theta.shape, theta.dtype)
        response, _ = conjugate_gradients(lambda v: free * hessian(v / root) / root, probe, lambda v: v, FORCING)
        return jnp.abs(response).max() * self.damping > 0.003
