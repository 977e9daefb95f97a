"""The kernel: minimise a quadratic plus an L1 norm within limits, exactly, by pivoting on a swept matrix.

Swept on the set A, with I the rest, a symmetric H becomes

    [ -inv(H_AA)        inv(H_AA) H_AI              ]
    [ H_IA inv(H_AA)    H_II - H_IA inv(H_AA) H_AI  ]

so one product gives both the minimiser over A and the gradient on I. Changing A by one is an update of rank one.

Any start is the minimiser of a nearby problem. As that problem moves in a straight line to the true one, its minimiser
follows a path that is linear between knots, and at each knot one parameter enters or leaves A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxshrink.solvers.penalty import smallest_subgradient
from jaxshrink.solvers.updates import Updated

KNOTS = 20  # for each parameter, past which rounding must have made the path go round in circles


class Tableau(NamedTuple):
    """A damped Hessian, scaled to a unit diagonal and swept on some of its M parameters."""

    matrix: Updated  # (M, M), with 2 added to the diagonal where it is swept, which keeps each update to rank one
    swept: Array  # (M,)
    scale: Array  # (M,), the roots of the Hessian's diagonal
    damping: Array  # (M,), added to the unit diagonal so that no pivot is 0

    def __matmul__(self, vector: Array) -> Array:
        return self.matrix @ vector - 2 * self.swept * vector

    def newton_step(self, gradient: Array) -> Array:
        """``-inv(H) @ gradient`` on the swept parameters, and 0 on the rest."""
        return jnp.where(self.swept, self @ jnp.where(self.swept, gradient / self.scale, 0) / self.scale, 0)

    def undetermined(self) -> Array:
        """Which swept parameters are held by the damping and not by the Hessian."""
        return self.swept & ((2 - self.matrix.diagonal()) * self.damping > 0.01)


def unswept(hessian: Array, damping: Array) -> Tableau:
    """The tableau of ``hessian`` (M, M) with nothing swept."""
    diagonal = jnp.abs(jnp.diagonal(hessian))
    scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    matrix = Updated.of(hessian / scale / scale[:, None] + jnp.diag(damping))
    return Tableau(matrix, jnp.zeros(len(scale), bool), scale, damping)


def swept_on(tableau: Tableau, chosen: Array) -> Tableau:
    """Sweep an `unswept` tableau on all ``chosen`` (M,) at once. It holds NaN unless they are positive definite."""
    matrix, identity = tableau.matrix.base, jnp.eye(len(chosen), dtype=tableau.scale.dtype)
    root = lax.linalg.cholesky(jnp.where(chosen & chosen[:, None], matrix, identity), symmetrize_input=False)
    rows = solve_triangular(root, jnp.where(chosen[:, None], jnp.where(chosen, -identity, matrix), 0), lower=True)
    untouched = jnp.where(chosen | chosen[:, None], 2 * identity, matrix)
    return tableau._replace(matrix=Updated.of(untouched - rows.T @ rows), swept=chosen)


class Corners(NamedTuple):
    """Where the objective is not smooth, and how the path treats it. All are (M,)."""

    l1: Array
    lower: Array
    upper: Array
    slack: Array  # a pull may end this far past its edge
    leeway: Array  # and may start this far past it, as the edge closes in along the path


class Knot(NamedTuple):
    """A place on the path. Of each parameter's value and its pull, which is minus its gradient, one is held."""

    tableau: Tableau
    held: Array  # (M,), the pull if the parameter is swept, and otherwise the value
    free: Array  # (M,), the other
    target: Array  # (M,), where `free` would end if there were no more knots
    remaining: Array  # the share of the path that is still to come
    odds: Array  # the way to the next knot, over the way from there to the end; inf if there is none
    which: Array  # parameter meets an edge there
    edge: Array

    def within_edges(self, corners: Corners, free: Array) -> Array:
        """``free``, clipped: a value to its limits and its side of the kink, and a pull to the slopes on each side."""
        (l1, lower, upper, *_), held, swept = corners, self.held, self.tableau.swept
        lowest = jnp.where(held > 0, jnp.maximum(lower, 0), lower)
        highest = jnp.where(held < 0, jnp.minimum(upper, 0), upper)
        leftward = jnp.where(held > lower, jnp.where(held > 0, l1, -l1), -jnp.inf)
        rightward = jnp.where(held < upper, jnp.where(held < 0, -l1, l1), jnp.inf)
        return jnp.clip(free, jnp.where(swept, lowest, leftward), jnp.where(swept, highest, rightward))

    def values(self, corners: Corners, remaining: Array | float) -> Array:
        """The parameters (M,) where a share of the path is ``remaining``, short of the next knot."""
        share = jnp.where(remaining > 0, remaining / self.remaining, 0)
        free = share * self.free + (1 - share) * self.target
        return jnp.where(self.tableau.swept, self.within_edges(corners, free), self.held)


def _looking_ahead(knot: Knot, corners: Corners) -> Knot:
    """The same with its next knot found."""
    swept, edge = knot.tableau.swept, knot.within_edges(corners, knot.target)
    excess = knot.target - edge
    gap = jnp.where(excess > 0, edge - knot.free, knot.free - edge) + ~swept * knot.remaining * corners.leeway
    odds = jnp.where(jnp.abs(excess) > ~swept * corners.slack, jnp.maximum(gap / jnp.abs(excess), 0), jnp.inf)
    # What has no kink or limit to rest on always enters, so that the tableau shows whether it is determined.
    adrift = ~swept & (knot.held > corners.lower) & (knot.held < corners.upper) & ((knot.held != 0) | (corners.l1 == 0))
    odds = jnp.where(adrift, 0, odds)
    which = lax.argmin(odds, 0, jnp.int32)
    return knot._replace(odds=odds[which], which=which, edge=edge[which])


def _next(knot: Knot, corners: Corners) -> Knot:
    """Go to the next knot, and sweep its parameter in or out."""
    (matrix, swept, scale, damping), j = knot.tableau, knot.which
    here, row, leaves = jnp.arange(len(swept)) == j, matrix.row(j).astype(scale.dtype), swept[j]
    # A pivot that rounding or negative curvature has spoilt is mended, as if by more damping.
    pivot, direction = jnp.where(leaves, row[j] - 2, jnp.maximum(jnp.abs(row[j]), damping[j])), jnp.where(leaves, -1, 1)
    row = jnp.where(here, pivot - direction, row)

    # What the held quantity must give up to stop the free one at its edge, and what that does to all the others.
    excess, units, share = knot.target[j] - knot.edge, jnp.where(swept, 1 / scale, scale), 1 / (1 + knot.odds)
    change, remaining = excess / units[j] / pivot, share * knot.remaining
    target = jnp.where(here, knot.held[j] + direction * change / units[j], knot.target - change * row * units)
    released = knot.held[j] - leaves * jnp.sign(excess) * remaining * corners.leeway[j]
    free = jnp.where(here, released, share * knot.free + share * knot.odds * knot.target)
    tableau = Tableau(matrix.less(row, 1 / pivot), swept ^ here, scale, damping)
    knot = Knot(tableau, jnp.where(here, knot.edge, knot.held), free, target, remaining, knot.odds, j, knot.edge)
    return _looking_ahead(knot, corners)


def setting_out(tableau: Tableau, start: Array, gradient: Array, corners: Corners) -> Knot:
    """The path's first knot. The pulls of the parameters that are not swept must be within their `leeway`."""
    swept, scale = tableau.swept, tableau.scale
    held = jnp.where(swept, jnp.where(jnp.where(start == 0, gradient < 0, start > 0), corners.l1, -corners.l1), start)
    product, free = tableau @ jnp.where(swept, (gradient + held) / scale, 0), jnp.where(swept, start, -gradient)
    one = jnp.ones((), start.dtype)
    knot = Knot(tableau, held, free, free + product * jnp.where(swept, 1 / scale, scale), one, one, jnp.int32(0), one)
    return _looking_ahead(knot, corners)


def follow(
    knot: Knot, corners: Corners, visit: Callable[[Knot, Any], Any] = lambda _, seen: seen, seen: Any = None
) -> tuple[Knot, Any]:
    """The path's last knot, and what ``visit`` has made of ``seen`` at each one before it."""

    def unfinished(state: tuple[Knot, Any, Array]) -> Array:
        return (state[0].odds < jnp.inf) & (state[2] < KNOTS * (len(knot.held) + 4))

    def step(state: tuple[Knot, Any, Array]) -> tuple[Knot, Any, Array]:
        return _next(state[0], corners), visit(*state[:2]), state[2] + 1

    def leg(state: tuple[Knot, Any, Array]) -> tuple[Knot, Any, Array]:
        """Steps for as long as their updates can be saved up."""
        tableau = state[0].tableau._replace(matrix=state[0].tableau.matrix.with_room())
        state = state[0]._replace(tableau=tableau), *state[1:]
        return lax.while_loop(lambda state: unfinished(state) & state[0].tableau.matrix.has_room, step, state)

    return lax.while_loop(unfinished, leg if len(knot.tableau.matrix.rows) else step, (knot, seen, jnp.int32(0)))[:2]


def minimize_model(
    tableau: Tableau, start: Array, gradient: Array, l1: Array, lower: Array, upper: Array, slack: Array
) -> tuple[Tableau, Array]:
    """Minimise ``gradient'd + d'Hd / 2 + sum(l1 * abs(start + d))`` within limits; all vectors are (M,).

    Violations under ``slack`` are left. Returns the tableau swept on the new active set, and ``start + d``.
    """
    worst = jnp.max(jnp.abs(smallest_subgradient(start, gradient, l1, lower, upper)) / tableau.scale)
    corners = Corners(l1, lower, upper, slack, worst * tableau.scale)
    end, _ = follow(setting_out(tableau, start, gradient, corners), corners)
    return end.tableau, end.values(corners, jnp.where(end.odds < jnp.inf, end.remaining, 0))
