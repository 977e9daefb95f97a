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
from jaxshrink.tuning.descent import Tuned, tune
from jaxshrink.tuning.leave_one_out import LeaveOneOut, leave_one_out
from jaxshrink.tuning.relaxed import Relaxed, relax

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
    "LeaveOneOut",
    "Likelihood",
    "Multinomial",
    "NegativeBinomial",
    "NoSolutionError",
    "Path",
    "Poisson",
    "Prior",
    "Relaxed",
    "Status",
    "Tuned",
    "Tweedie",
    "cross_validate",
    "fit",
    "leave_one_out",
    "log_posterior",
    "path",
    "relax",
    "tune",
]
