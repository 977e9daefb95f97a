"""The kernel: minimise a quadratic plus an L1 norm within limits, exactly, by pivoting on a swept matrix.

Swept on the set A, with I the rest, a symmetric H becomes

    [ -inv(H_AA)        inv(H_AA) H_AI              ]
    [ H_IA inv(H_AA)    H_II - H_IA inv(H_AA) H_AI  ]

so one product gives both the minimiser over A and the gradient on I. Changing A by a block is one low-rank update.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxshrink.solvers.penalty import smallest_subgradient
from jaxshrink.solvers.updates import Updated

BLOCK = 8  # parameters that may enter or leave in one round
NARROW_BLOCK = 4  # in a tableau of middling size, where few change at each lam and a matrix product is mostly overhead
PATIENCE = 3  # rounds of block exchanges allowed without a new low in the count of violations


class Tableau(NamedTuple):
    """A damped Hessian, scaled to a unit diagonal and swept on some of its M parameters."""

    matrix: Updated  # (M, M)
    swept: Array  # (M,)
    scale: Array  # (M,), the roots of the Hessian's diagonal
    damping: Array  # (M,), added to the unit diagonal so that no pivot is 0

    def newton_step(self, gradient: Array) -> Array:
        """``-inv(H) @ gradient`` on the swept parameters, and 0 on the rest."""
        return jnp.where(self.swept, self.matrix @ jnp.where(self.swept, gradient / self.scale, 0) / self.scale, 0)

    def undetermined(self) -> Array:
        """Which swept parameters are held by the damping and not by the Hessian."""
        return self.swept & (-self.matrix.diagonal() * self.damping > 0.01)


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
    untouched = jnp.where(chosen | chosen[:, None], 0, matrix)
    return tableau._replace(matrix=Updated.of(untouched - rows.T @ rows), swept=chosen)


def _invert_pivots(block: Array, direction: Array, rank: Array) -> tuple[Array, Array, Array]:
    """Invert ``block`` (B, B) on the entries with a ``direction``, less those that would enter on a tiny pivot.

    The first entry is always taken, so that every round makes progress. Returns the inverse, the directions taken, and
    whether any pivot was tiny.
    """
    smallest = jnp.finfo(block.dtype).eps ** 0.4
    index = jnp.arange(len(direction))

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        block, pivots = state
        row, here = block[k], index == k
        taken = (direction[k] < 0) | ((direction[k] > 0) & ((row[k] > smallest) | (k == 0)))
        edge = jnp.where(here, -1, row)
        updated = jnp.where(here | here[:, None], 0, block) - edge * edge[:, None] / row[k]
        return jnp.where(taken, updated, block), jnp.where(here, row[k], pivots)

    block, pivots = lax.fori_loop(0, rank, eliminate, (block, jnp.zeros_like(direction)))
    tiny = (direction > 0) & ~(pivots > smallest)
    direction = jnp.where(tiny & (index > 0), 0, direction)
    return -block * jnp.abs(direction * direction[:, None]), direction, tiny.any()


def _exchange(matrix: Updated, chosen: Array, direction: Array) -> tuple[Updated, Array, Array, Callable[..., Array]]:
    """Sweep the ``chosen`` (B,) in (+1), out (-1) or, at their end, not at all (0).

    Also returns what `_invert_pivots` found, and a function that brings a product with the old matrix up to date.
    """
    matrix, rank = matrix.with_room(len(chosen)), jnp.sum(direction != 0, dtype=jnp.int32)
    old_rows = matrix.rows(chosen)
    inverse, direction, singular = _invert_pivots(old_rows[:, chosen], direction, rank)
    marks = direction[:, None] * (chosen[:, None] == jnp.arange(old_rows.shape[1]))
    rows = old_rows - marks

    def renewed(product: Array, old: Array, new: Array) -> Array:
        """From ``product``, with ``old`` (M,), to the product with ``new``, which differs only where ``chosen``."""
        return product + (new - old)[chosen] @ old_rows - (inverse @ (rows @ new)) @ rows - 2 * marks.sum(0) * new

    return matrix.less(rows, inverse, chosen, 2 * direction, rank), direction, singular, renewed


class _Round(NamedTuple):
    matrix: Updated
    swept: Array
    positive: Array  # on which side of its kink each swept parameter is
    point: Array  # feasible throughout; what is not swept stays where this puts it
    product: Array  # of the matrix and what these three give it
    target: Array  # the minimiser over the swept parameters, feasible or not
    inside: Array  # the target, clipped to those sides and the limits
    push: Array  # the subgradient at the target, where it calls for a parameter to enter
    violations: Array  # how many parameters are outside or pushed
    first_edge: Array  # the share of the way to the target at which a parameter meets its edge; 2 if none does
    fewest: Array
    patience: Array
    rounds: Array


def minimize_model(
    tableau: Tableau, start: Array, gradient: Array, l1: Array, lower: Array, upper: Array, slack: Array
) -> tuple[Tableau, Array]:
    """Minimise ``gradient'd + d'Hd / 2 + sum(l1 * abs(start + d))`` within limits; all vectors are (M,).

    Rounds exchange all violators, a block at a time. That is fast but can cycle, so when it stalls or meets a singular
    pivot they turn to the primal active-set rule, which only lowers the objective and so must end. Violations under
    ``slack`` are left. Returns the tableau swept on the new active set, and ``start + d``.
    """
    scale, size = tableau.scale, len(start)
    block = NARROW_BLOCK if 32 < size <= 128 else min(BLOCK, size)

    def reaches(point: Array, target: Array, inside: Array) -> Array:
        return jnp.where(jnp.abs(target - inside) > 0, (inside - point) / (target - point), 2)

    def given(swept: Array, positive: Array, point: Array) -> Array:
        return jnp.where(swept, (gradient + jnp.where(positive, l1, -l1)) / scale, (start - point) * scale)

    def inspect(
        matrix: Updated, swept: Array, positive: Array, point: Array, product: Array, *progress: Array
    ) -> _Round:
        target = jnp.where(swept, start + product / scale, point)
        inside = jnp.clip(jnp.where(swept & (l1 > 0) & (positive != (target > 0)), 0, target), lower, upper)
        push = smallest_subgradient(point, gradient - product * scale, l1, lower, upper)
        # What has no kink or limit to rest on always enters, so that the tableau shows whether it is determined.
        adrift = (l1 == 0) & (point > lower) & (point < upper)
        push = jnp.where(swept, 0, jnp.where(jnp.abs(push) > slack, push, adrift * slack))
        reach = reaches(point, target, inside)
        # One joint reduction compiles to one kernel, where two would make six.
        tallies, empty = (((reach < 2) | (push != 0)).astype(jnp.int32), reach), (jnp.int32(0), reach.dtype.type(2))
        violations, first_edge = lax.reduce(tallies, empty, lambda a, b: (a[0] + b[0], lax.min(a[1], b[1])), (0,))
        return _Round(matrix, swept, positive, point, product, target, inside, push, violations, first_edge, *progress)

    def exchange(state: _Round) -> _Round:
        matrix, swept, positive, point, product, target, inside, push, violations, first_edge = state[:10]
        patience = jnp.where((violations < state.fewest) & (state.patience > 0), PATIENCE, state.patience - 1)

        # The careful rule: go towards the target until a parameter meets its edge, and enter only on arrival.
        careful = patience <= 0
        leaving = reaches(point, target, inside) <= jnp.where(careful, jnp.minimum(first_edge * (1 + 8 * eps), 1), 1)
        entering = (push != 0) & ~(careful & (first_edge < 2))
        advanced = jnp.clip(
            point + first_edge * (target - point), jnp.minimum(point, inside), jnp.maximum(point, inside)
        )
        point = jnp.where(leaving, inside, jnp.where(careful, advanced, point))

        urgency = jnp.where(leaving, jnp.inf, jnp.where(entering, jnp.minimum(jnp.abs(push) / slack, 1e30), 0))
        urgency, chosen = lax.top_k(urgency.astype(jnp.float32), block)
        direction = jnp.where(urgency == jnp.inf, -1, urgency > 0).astype(start.dtype)
        matrix, direction, singular, renewed = _exchange(matrix, chosen, direction)
        positive = jnp.where(swept, positive, jnp.where(point == 0, push < 0, point > 0))
        swept ^= jnp.any((chosen[:, None] == jnp.arange(size)) & (direction[:, None] != 0), axis=0)
        progress = jnp.minimum(violations, state.fewest), jnp.where(singular, 0, patience), state.rounds + 1
        product = renewed(product, given(*state[1:4]), given(swept, positive, point))
        return inspect(matrix, swept, positive, point, product, *progress)

    eps = jnp.finfo(start.dtype).eps
    position = tableau.swept, jnp.where(start == 0, gradient < 0, start > 0), start
    progress = jnp.int32(size + 1), jnp.int32(PATIENCE), jnp.int32(0)
    begin = inspect(tableau.matrix, *position, tableau.matrix @ given(*position), *progress)
    end = lax.while_loop(lambda state: (state.violations > 0) & (state.rounds < 2 * size + 50), exchange, begin)
    return tableau._replace(matrix=end.matrix, swept=end.swept), jnp.where(end.first_edge < 2, end.point, end.target)
