"""Solving for the lam at which a fit has a given size or degrees of freedom."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxshrink.arrays import fetched, namespace
from jaxshrink.errors import InputError, Status
from jaxshrink.fitting import engine
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.failures import solve_or_raise
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import Call
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import NON_NEGATIVE, POSITIVE, ScaledPrior
from jaxshrink.solvers.certificate import Settings
from jaxshrink.solvers.roots import as_root

STRIDE = 2.0  # in log(lam), while the answer is not yet bracketed
MOST_FITS = 100


def constrained(call: Call, kind: str, target: Any) -> Estimates:
    """The fit whose ``"bound"`` or ``"df"`` is ``target``; or at lam = 0, if a bound does not bind."""
    problem, prior = call.problem, call.problem.prior
    if not isinstance(prior, ScaledPrior):
        raise InputError(f"{kind} needs a prior such as js.GaussianPrior() to solve for its lam.")
    is_ridge = not prior.is_sparse
    if kind == "df" and not is_ridge:
        raise InputError("df needs a GaussianPrior: a lasso's degrees of freedom move in steps. Use bound or lam.")
    if kind == "bound" and problem.n_responses > 1:
        raise InputError("bound would need a different lam for each response. Fit them one at a time.")
    target = fetched(checks.scalar(kind, target, call.backend.dtype, POSITIVE if is_ridge else NON_NEGATIVE))
    if call.backend.traced:
        return engine.spoiled(_traced(problem, call.settings, kind, target), (problem, target))

    search = _Search.at(np.log(engine.default_lams(problem, call.settings)[0]))
    while search.unfinished(target):
        estimates = solve_or_raise(problem, np.exp(search.guess)[None], call.settings, call.schema)
        search = search.told(_measure(problem, estimates, kind) - target)
    estimates = solve_or_raise(problem, search.lam()[None], call.settings, call.schema)
    if not _meets(problem, estimates, kind, target):
        raise InputError(f"{kind}={target:g} is out of reach: the nearest is {_measure(problem, estimates, kind):.6g}.")
    return estimates


class _Search(NamedTuple):
    """The Illinois rule for the root of a falling function of ``log(lam)``, once steps have bracketed it."""

    guess: Any
    last: Any
    last_excess: Any
    other: Any  # the nearest point on the other side of the root; NaN until there is one
    other_excess: Any
    count: Any

    @classmethod
    def at(cls, guess: Any) -> "_Search":
        unknown = guess * np.nan
        return cls(guess, unknown, unknown, unknown, unknown, np.int32(0))

    def told(self, excess: Any) -> "_Search":
        """The search, once the function is known to be ``excess`` at the guess."""
        xp = namespace(excess)
        crossed = xp.where(excess > 0, self.last_excess <= 0, self.last_excess > 0)
        other = xp.where(crossed, self.last, self.other)
        other_excess = xp.where(crossed, self.last_excess, self.other_excess / 2)
        secant = self.guess - excess * (self.guess - other) / (excess - other_excess)
        stride = xp.where(excess > 0, self.guess + STRIDE, self.guess - STRIDE)
        return _Search(
            xp.where(xp.isnan(other), stride, secant), self.guess, excess, other, other_excess, self.count + 1
        )

    def unfinished(self, target: Any) -> Any:
        xp, eps = namespace(self.guess), np.finfo(self.guess.dtype).eps
        found = (abs(self.last_excess) <= eps**0.7 * target) | (abs(self.last - self.other) <= eps**0.7)
        exhausted = self.count * STRIDE > 20 - np.log(eps)
        return xp.where(xp.isnan(self.other), ~exhausted, ~found & (self.count < MOST_FITS))

    def lam(self) -> Any:
        xp = namespace(self.guess)
        return xp.where(xp.isnan(self.other) & (self.last_excess <= 0), 0, xp.exp(self.last))


def _measure(problem: Problem, estimates: Estimates, kind: str) -> Any:
    if kind == "df":
        return estimates.df[0, 0]
    assert isinstance(problem.prior, ScaledPrior)
    return fetched(_size(problem.prior.scaled(estimates.sd), estimates.coef[0, 0]))


@jax.jit
def _size(prior: ScaledPrior, coef: Array) -> Array:
    """The penalty, which for ridge is doubled to ``sum(u**2)``."""
    return -jax.vmap(prior.log_prob)(jnp.atleast_2d(coef)).sum() * (1 if prior.is_sparse else 2)


def _meets(problem: Problem, estimates: Estimates, kind: str, target: Any) -> Any:
    excess = _measure(problem, estimates, kind) - target
    close = abs(excess) <= np.finfo(excess.dtype).eps ** 0.35 * target
    return close | ((kind == "bound") & (estimates.lams[0] == 0) & (excess <= 0))


@partial(jax.jit, static_argnums=2)
def _traced(problem: Problem, settings: Settings, kind: str, target: Array) -> Estimates:
    def excess(problem: Problem, target: Array, lam: Array) -> Array:
        return _measure(problem, engine.solve_traced(problem, lam[None], settings), kind) - target

    fixed = lax.stop_gradient((problem, target))
    search = lax.while_loop(
        lambda search: search.unfinished(fixed[1]),
        lambda search: search.told(excess(*fixed, jnp.exp(search.guess))),
        _Search.at(jnp.log(engine.solve_traced(fixed[0], None, settings).lams[0])),
    )
    # The constraint determines lam, and so its derivatives, wherever it binds.
    found = search.lam()
    binds = (found > 0) & (target > 0)

    def condition(lam: Array) -> Array:
        return jnp.where(binds, excess(problem, target, lam), lam - found)

    lam = as_root(found, condition, lambda slope, x: x / slope(jnp.ones_like(x)))
    estimates = engine.solve_traced(problem, lam[None], settings)
    missed = (estimates.status == Status.OK) & ~_meets(problem, estimates, kind, target)
    return estimates._replace(status=jnp.where(missed, int(Status.BAD_INPUT), estimates.status))
