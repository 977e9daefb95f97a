"""scikit-learn estimators."""

from jaxshrink.extras import needs

with needs("scikit-learn", extra="sklearn"):
    from jaxshrink.sklearn.estimators import ShrinkClassifier, ShrinkClassifierCV, ShrinkRegressor, ShrinkRegressorCV

__all__ = ["ShrinkClassifier", "ShrinkClassifierCV", "ShrinkRegressor", "ShrinkRegressorCV"]
