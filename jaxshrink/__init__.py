"""Exact, fast and differentiable shrinkage models in JAX."""

from jaxshrink.errors import ConvergenceError, InputError, NoSolutionError, Status
from jaxshrink.fitting.results import Fit, Path
from jaxshrink.fitting.verbs import fit, log_posterior, path
from jaxshrink.inference import *  # noqa: F403
from jaxshrink.objectives import (
    Binomial,
    ElasticNetPrior,
    Gamma,
    Gaussian,
    GaussianPrior,
    GroupLaplacePrior,
    LaplacePrior,
    Likelihood,
    Multinomial,
    NegativeBinomial,
    Poisson,
    Prior,
    Tweedie,
)
from jaxshrink.selection import *  # noqa: F403
from jaxshrink.tuning.cross_validation import CrossValidation, cross_validate

__all__ = [
    "Binomial",
    "ConvergenceError",
    "CrossValidation",
    "ElasticNetPrior",
    "Fit",
    "Gamma",
    "Gaussian",
    "GaussianPrior",
    "GroupLaplacePrior",
    "InputError",
    "LaplacePrior",
    "Likelihood",
    "Multinomial",
    "NegativeBinomial",
    "NoSolutionError",
    "Path",
    "Poisson",
    "Prior",
    "Status",
    "Tweedie",
    "cross_validate",
    "fit",
    "log_posterior",
    "path",
]
