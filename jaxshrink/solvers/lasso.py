"""The least-squares lasso, whose quadratic model is exact: pivoting alone solves it, with no Newton loop."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.solvers import pivoting
from jaxshrink.solvers.certificate import Settings, Solution, certify, verdict, yardstick
from jaxshrink.solvers.factored import damping_for
from jaxshrink.solvers.losses import Moments
from jaxshrink.solvers.penalty import Penalty


def walk(loss: Moments, penalty: Penalty, lams: Array, start: Array, settings: Settings) -> Solution:
    """The fits at positive ``lams`` (L,). The tableau is never rebuilt, so a failure is for `newton.walk` to mend."""
    slacks = settings.tol / 8 * jax.vmap(lambda lam: yardstick(loss.at(start), penalty, start, lam, settings.tol))(lams)

    def solve(
        state: tuple[pivoting.Tableau, Array], own: tuple[Array, Array]
    ) -> tuple[tuple[pivoting.Tableau, Array], Array]:
        (tableau, theta), (lam, slack) = state, own
        limits = penalty.lower, penalty.upper
        state = pivoting.minimize_model(tableau, theta, loss.gradient(theta), penalty.slopes(lam), *limits, slack)
        return state, state[1]

    tableau = pivoting.unswept(loss.gram, damping_for(penalty, jnp.ones_like(lams[0])))
    thetas = lax.scan(solve, (tableau, start), (lams, slacks))[1]
    kkt = jax.vmap(lambda theta, lam: certify(loss.at(theta), penalty, theta, lam, settings.tol))(thetas, lams)
    return Solution(thetas, verdict(kkt <= settings.tol), kkt)
