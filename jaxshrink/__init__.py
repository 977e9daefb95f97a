"""Exact, fast and differentiable shrinkage models in JAX."""

from jaxshrink.errors import ConvergenceError, InputError, NoSolutionError, Status
from jaxshrink.fitting.results import Fit, Path
from jaxshrink.fitting.verbs import fit, log_posterior, path
from jaxshrink.inference import (
    Inference,
    Intervals,
    Orthogonalization,
    Tests,
    compare,
    infer,
    orthogonalize,
    standardize,
)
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
from jaxshrink.selection import (
    LarsPath,
    Stepwise,
    SubsetCrossValidation,
    Subsets,
    cross_validate_subsets,
    lars,
    stepwise,
    subsets,
)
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
    "Inference",
    "InputError",
    "Intervals",
    "LaplacePrior",
    "LarsPath",
    "LeaveOneOut",
    "Likelihood",
    "Multinomial",
    "NegativeBinomial",
    "NoSolutionError",
    "Orthogonalization",
    "Path",
    "Poisson",
    "Prior",
    "Relaxed",
    "Status",
    "Stepwise",
    "SubsetCrossValidation",
    "Subsets",
    "Tests",
    "Tuned",
    "Tweedie",
    "compare",
    "cross_validate",
    "cross_validate_subsets",
    "fit",
    "infer",
    "lars",
    "leave_one_out",
    "log_posterior",
    "orthogonalize",
    "path",
    "relax",
    "standardize",
    "stepwise",
    "subsets",
    "tune",
]
