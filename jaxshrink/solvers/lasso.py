"""The least-squares lasso, whose quadratic model is exact: pivoting alone solves it, with no Newton loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.solvers import pivoting
from jaxshrink.solvers.certificate import Settings, Solution, certify, verdict, yardstick
from jaxshrink.solvers.factored import damping_for
from jaxshrink.solvers.losses import Moments
from jaxshrink.solvers.penalty import Penalty
from jaxshrink.solvers.updates import symmetric_product

TRIES = 3  # at one lam; each refines away most of what the damping and the tableau's drift left


class _State(NamedTuple):
    tableau: pivoting.Tableau
    theta: Array
    gradient: Array
    thetas: Array  # (L, m)
    place: Array
    tries: Array


def walk(loss: Moments, penalty: Penalty, lams: Array, start: Array, settings: Settings) -> Solution:
    """The fits at positive ``lams`` (L,). The tableau is never rebuilt, so a failure is for `newton.walk` to mend."""
    slacks = settings.tol / 8 * jax.vmap(lambda lam: yardstick(loss.at(start), penalty, start, lam, settings.tol))(lams)

    def solve(state: _State) -> _State:
        lam, slack = lams[state.place], slacks[state.place]
        corners = penalty.slopes(lam), penalty.lower, penalty.upper
        tableau, theta = pivoting.minimize_model(state.tableau, state.theta, state.gradient, *corners, slack)
        gradient = symmetric_product(loss.gram, theta) - loss.linear
        done = (state.tries >= TRIES) | (jnp.max(jnp.abs(penalty.steepest(theta, gradient, lam)) - 4 * slack) <= 0)
        thetas = state.thetas.at[state.place].set(theta)
        return _State(tableau, theta, gradient, thetas, state.place + done, jnp.where(done, 1, state.tries + 1))

    tableau = pivoting.unswept(loss.gram, damping_for(penalty, jnp.ones_like(lams[0])))
    state = _State(tableau, start, loss.gradient(start), jnp.zeros_like(slacks), jnp.int32(0), jnp.int32(1))
    thetas = lax.while_loop(lambda state: state.place < len(lams), solve, state).thetas
    kkt = jax.vmap(lambda theta, lam: certify(loss.at(theta), penalty, theta, lam, settings.tol))(thetas, lams)
    return Solution(thetas, verdict(kkt <= settings.tol), kkt)
