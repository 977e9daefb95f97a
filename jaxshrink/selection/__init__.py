"""Choosing columns."""

from jaxshrink.selection.best_subsets import Subsets, subsets
from jaxshrink.selection.least_angle import LarsPath, lars
from jaxshrink.selection.sizes import SubsetCrossValidation, cross_validate_subsets
from jaxshrink.selection.steps import Stepwise, stepwise

__all__ = [
    "LarsPath",
    "Stepwise",
    "SubsetCrossValidation",
    "Subsets",
    "cross_validate_subsets",
    "lars",
    "stepwise",
    "subsets",
]
