"""Requests that their shapes alone show to be too large."""

import math

from jaxshrink.errors import InputError
from jaxshrink.inputs.problem import Problem
from jaxshrink.solvers.routes import MOST_CURVATURES

MOST_UNPENALIZED = 10_000  # coefficients; with no prior the Hessian is always formed
MOST_RETURNED = 2**30  # coefficients in one result: 8 GB
ADD_A_PRIOR = "give every column a prior, such as prior=js.GaussianPrior(), with lam > 0"


def coefficients(problem: Problem) -> int:
    """How many the fits of all responses have at one lam."""
    return problem.X.shape[1] * problem.n_responses * math.prod(problem.likelihood.eta_shape)


def require_room_for_path(problem: Problem, length: int) -> None:
    if length * (each := coefficients(problem)) > MOST_RETURNED:
        raise InputError(
            f"{length} lams with {each} coefficients each are more than the {MOST_RETURNED} that a result may hold. "
            "Pass fewer lams, or fewer responses at a time."
        )


def require_room_for_hessian(problem: Problem) -> None:
    """With no prior and no limits, there is no way round it."""
    (n, p), classes = problem.X.shape, math.prod(problem.likelihood.eta_shape)
    if problem.prior is not None or problem.lower is not None:
        return
    if p * classes > MOST_UNPENALIZED:
        raise InputError(
            f"X has {p} columns, but a fit with no prior may have {MOST_UNPENALIZED} coefficients: {ADD_A_PRIOR}."
        )
    if classes > 1 and n * classes**2 > 4 * MOST_CURVATURES:
        raise InputError(f"{classes} classes on {n} rows are too many for a fit with no prior: {ADD_A_PRIOR}.")
