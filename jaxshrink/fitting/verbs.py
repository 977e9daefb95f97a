"""`fit`, `path` and the objective that they maximise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshrink import progress
from jaxshrink.errors import InputError
from jaxshrink.fitting import engine, grids, sizes
from jaxshrink.fitting.columns import location_and_spread
from jaxshrink.fitting.constraints import constrained
from jaxshrink.fitting.engine import Estimates
from jaxshrink.fitting.failures import solve_or_raise
from jaxshrink.fitting.results import Fit, Path, linear_predictor
from jaxshrink.inputs import checks, names
from jaxshrink.inputs.call import MAX_ITER, Call, posed
from jaxshrink.inputs.problem import Problem
from jaxshrink.inputs.storage import on_any_mesh
from jaxshrink.inputs.streaming import condensed
from jaxshrink.objectives import NON_NEGATIVE, Gaussian, Likelihood, Prior, ScaledPrior
from jaxshrink.solvers.losses import Rows

GAUSSIAN = Gaussian()
CHUNK_ENTRIES = 2**24  # the most entries in any one array while many responses are fitted


@on_any_mesh
def fit(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lam: Any = None,
    bound: Any = None,
    df: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    lower: Any = None,
    upper: Any = None,
    missing: str = "raise",
    init: Any = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    max_active: int | None = None,
) -> Fit:
    """Minimise ``-sum(weights * likelihood.log_prob(eta, y)) - lam * prior.log_prob(coef)``.

    Args:
        X: (n, p), as an array (dense, sparse, memory-mapped or sharded by rows) or a data frame; or a formula.
        y: (n,), or (n, K) for K Gaussian responses; or the data frame for a formula.
        likelihood: The distribution of ``y`` given ``eta = intercept + X @ coef + offset``.
        prior: The prior on ``coef``; None for maximum likelihood.
        lam: The prior's weight, 1 unless given.
        bound: In place of ``lam``, the most that the penalty may be: ``sum(abs(u))`` for the lasso, and for ridge
            ``sum(u**2)``. If the fit with no prior is within it, ``lam`` is 0.
        df: In place of ``lam``, ridge's degrees of freedom, without the intercept.
        weights: (n,). A row of weight 2 counts twice.
        offset: (n,) or (n, K), added to ``eta``.
        intercept: Whether to fit an unpenalised intercept.
        lower: () or (p,), the least that ``coef`` may be.
        upper: () or (p,), the most.
        missing: ``"drop"`` leaves out rows with a missing value, where ``"raise"`` refuses them.
        init: Where to start: an earlier `Fit`, a pair ``(coef, intercept)``, or ``coef``.
        tol: The most that ``kkt`` may be: by default 1e-6 in float64 and 1e-4 in float32.
        max_iter: The most Newton steps.
        max_active: Under a transformation, the most non-zero coefficients that a wide sparse fit makes room for.

    Example:
        >>> fit([[0], [1], [2], [3]], [1, 3, 2, 6], prior=GaussianPrior(scale=1), lam=2).coef.round(6)
        array([1.])
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "lower": lower, "upper": upper}
    solving: Any = {"tol": tol, "max_iter": max_iter, "max_active": max_active}
    others = lam, bound, df, init
    with posed(X, y, likelihood, prior, **shared, **solving, missing=missing, others=others, as_stored=True) as call:
        call, _ = condensed(call)
        given = {name: value for name, value in (("lam", lam), ("bound", bound), ("df", df)) if value is not None}
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each set the strength of the prior. Pass only one.")
        if bound is None and df is None:
            return call.backend.deliver(fit_call(call, lam, init))
        return call.backend.deliver(Path.of(constrained(call, *given.popitem()), call)[0])


@on_any_mesh
def path(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    *,
    lams: Any = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    lower: Any = None,
    upper: Any = None,
    missing: str = "raise",
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    max_active: int | None = None,
    batching: str = "auto",
) -> Path:
    """`fit` at each of ``lams``, which come back in the order given.

    Args:
        lams: (L,). By default 100 of them, from the empty model down to almost no shrinkage.
        batching: ``"vmap"`` solves fits side by side and ``"sequential"`` in turn, to the same answers. ``"auto"``
            takes the first on an accelerator and the second on a CPU.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept, "lower": lower, "upper": upper}
    solving: Any = {"tol": tol, "max_iter": max_iter, "max_active": max_active, "batching": batching}
    with posed(X, y, likelihood, prior, **shared, **solving, missing=missing, others=lams, as_stored=True) as call:
        call, _ = condensed(call)
        return call.backend.deliver(Path.of(estimate(call, call.lams(lams)), call))


def log_posterior(
    coef: Any,
    intercept: Any,
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    prior: Prior | None = None,
    lam: Any = 1.0,
    *,
    weights: Any = None,
    offset: Any = None,
) -> Any:
    """``sum(weights * likelihood.log_prob(eta, y)) + lam * prior.log_prob(coef)``, which `fit` maximises.

    ``coef`` is (p,) or (p, K), and ``intercept`` () or (K,). Pass None as the intercept of a model that has none, so
    that a default scale is the one that `fit` would use.
    """
    shared: Any = {"weights": weights, "offset": offset, "intercept": intercept is not None}
    with posed(X, y, likelihood, prior, **shared, others=(coef, intercept, lam)) as call:
        coef, intercept = _parameters(call, "coef", coef, 0 if intercept is None else intercept)
        lam = checks.scalar("lam", lam, call.backend.dtype, NON_NEGATIVE)
        return call.backend.deliver(_log_posterior(call.problem, coef, intercept, lam))


@jax.jit
def _log_posterior(problem: Problem, coef: jax.Array, intercept: jax.Array, lam: jax.Array) -> jax.Array:
    eta = linear_predictor(problem.X, coef[None], intercept[None], problem.offset)[0].T

    def log_likelihood(eta: jax.Array, y: jax.Array) -> jax.Array:
        return -Rows(problem.likelihood, problem.X.T, y, problem.weights, problem.offset).losses(eta).sum()

    total = jax.vmap(log_likelihood)(eta, problem.y.T).sum() if problem.y.ndim == 2 else log_likelihood(eta, problem.y)
    if (prior := problem.prior) is None:
        return total
    if isinstance(prior, ScaledPrior):
        prior = prior.scaled(
            location_and_spread(problem.X, problem.weights / problem.weights.sum(), problem.intercept)[1].sd
        )
    return total + lam * jax.vmap(prior.log_prob)(jnp.atleast_2d(coef.T)).sum()


def fit_call(call: Call, lam: Any = None, init: Any = None) -> Fit:
    """`fit`, for arguments that have been through the door."""
    if lam is not None and call.problem.prior is None and (call.backend.traced or np.any(lam)):
        raise InputError("lam weighs a prior, but there is none. Pass one, such as prior=js.LaplacePrior().")
    lam = checks.scalar("lam", 1 if lam is None else lam, call.backend.dtype, NON_NEGATIVE)
    lams = lam[None] if call.backend.traced else np.array(lam)[None]
    return Path.of(estimate(call, lams, _start(call, init)), call)[0]


def estimate(call: Call, lams: Any, init: Any = None) -> Estimates:
    """Fits on all rows. A failure raises where values can be seen, and gives NaN where they cannot."""
    problem, settings = call.problem, call.settings
    length = grids.LENGTH if lams is None else len(lams)
    sizes.require_room_for_path(problem, length)
    if call.backend.traced:
        return engine.spoiled(engine.solve_traced(problem, lams, settings, init), (problem, lams))
    chunks = response_chunks(problem, length)
    if len(chunks) > 1 and lams is None:
        lams = engine.default_lams(problem, settings)
    starts = [
        None if init is None else jax.tree.map(lambda x, chunk=chunk: np.asarray(x)[chunk], init) for chunk in chunks
    ]
    parts = zip(map(problem.of_responses, progress.shown(chunks, "responses")), starts, strict=True)
    return joined([solve_or_raise(part, lams, settings, call.schema, start) for part, start in parts])


def response_chunks(problem: Problem, fits: int) -> list[slice]:
    """The responses in nearly equal groups, each small enough to be given ``fits`` fits at once."""
    count = -(-problem.n_responses // max(1, CHUNK_ENTRIES // (fits * max(problem.X.shape))))
    size = -(-problem.n_responses // count)
    return [slice(start, start + size) for start in range(0, problem.n_responses, size)]


def joined(parts: list[Estimates]) -> Estimates:
    """The estimates of several groups of responses as one."""
    if len(parts) == 1:
        return parts[0]
    return Estimates(*parts[0][:2], *map(np.concatenate, zip(*(part[2:] for part in parts), strict=True)))


def _parameters(call: Call, name: str, coef: Any, intercept: Any) -> tuple[Any, Any]:
    """A user's coefficients and intercept, checked against the problem's shapes."""
    problem, dtype = call.problem, call.backend.dtype
    outputs = problem.y.shape[1:] or problem.likelihood.eta_shape
    coef = names.by_column(name, coef, call.schema, None, dtype)
    coef, intercept = checks.numbers(name, coef, dtype), checks.numbers(name, intercept, dtype)
    if coef.shape != (problem.X.shape[1], *outputs) or intercept.shape not in ((), outputs):
        raise InputError(
            f"{name} must have shape {(problem.X.shape[1], *outputs)} and its intercept {outputs}, "
            f"not {coef.shape} and {intercept.shape}."
        )
    return coef, intercept + np.zeros(outputs, dtype)


def _start(call: Call, init: Any) -> Any:
    """``init`` as the engine's ``(coef, intercept)``, with a leading axis of responses."""
    if init is None:
        return None
    if isinstance(init, Fit):
        init = init.coef, init.intercept
    is_pair = isinstance(init, tuple) and len(init) == 2 and np.ndim(init[0]) > np.ndim(init[1])
    coef, intercept = _parameters(call, "init", *(init if is_pair else (init, 0)))
    if not is_pair:  # so that the linear predictor starts near 0, wherever the columns are centred
        intercept = -(call.problem.weights @ call.problem.X / call.problem.weights.sum()) @ coef
    return (coef.T, intercept) if call.problem.y.ndim == 2 else (coef.T[None], intercept[None])
