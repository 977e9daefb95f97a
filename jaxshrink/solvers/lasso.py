"""The least-squares lasso, whose quadratic model is exact: the kernel's path from the empty fit is the lasso's own."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxshrink.solvers import pivoting
from jaxshrink.solvers.certificate import Settings, Solution, strict_kkt, verdict, yardstick
from jaxshrink.solvers.losses import Moments
from jaxshrink.solvers.penalty import Penalty


def walk(loss: Moments, penalty: Penalty, lams: Array, start: Array, settings: Settings) -> Solution:
    """The fits at positive ``lams`` (L,). Nothing is refined, so a failure is for `newton.walk` to mend."""
    l1, last, tol, eps = penalty.slopes(1), lams[-1], settings.tol, jnp.finfo(lams.dtype).eps
    mean = jnp.where(jnp.arange(len(start)) == 0, loss.linear[0] / jnp.maximum(loss.gram[0, 0], eps), 0)
    empty = jnp.clip(mean, penalty.lower, penalty.upper)
    point = loss.at(empty)
    fall = jnp.max(jnp.where((l1 > 0) & ~penalty.pinned, jnp.abs(point.gradient) / l1, 0)) + last
    slack = tol / 8 * yardstick(point, penalty, empty, last, tol)
    corners = pivoting.Corners(last * l1, penalty.lower, penalty.upper, slack, fall * l1)
    stops = jnp.minimum((lams - last) / fall, 1)

    def record(knot: pivoting.Knot, seen: tuple[Array, Array]) -> tuple[Array, Array]:
        """Add the fits that come before the next knot, or within rounding of it, so that their zeros are exact."""
        bound = knot.remaining / (1 + knot.odds) * (1 - jnp.minimum(tol / 8, eps**0.75))
        return lax.while_loop(
            lambda seen: (seen[1] < len(lams)) & (stops[seen[1]] >= bound),
            lambda seen: (seen[0].at[seen[1]].set(knot.values(corners, stops[seen[1]])), seen[1] + 1),
            seen,
        )

    knot = pivoting.setting_out(pivoting.unswept(loss.gram, jnp.full_like(l1, eps)), empty, point.gradient, corners)
    blank = jnp.zeros((len(lams), len(start)), lams.dtype), jnp.int32(0)
    thetas, _ = record(*pivoting.follow(knot, corners, record, blank))
    kkt = jax.vmap(lambda theta, lam: strict_kkt(loss.at(theta), penalty, theta, lam, tol))(thetas, lams)
    return Solution(thetas, verdict(kkt <= tol), kkt)
