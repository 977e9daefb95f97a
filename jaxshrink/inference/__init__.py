"""Standard errors, intervals and tests."""

from jaxshrink.inference.columns import Orthogonalization, orthogonalize, standardize
from jaxshrink.inference.hypotheses import compare
from jaxshrink.inference.reports import Intervals, Tests
from jaxshrink.inference.results import Inference
from jaxshrink.inference.verbs import infer

__all__ = ["Inference", "Intervals", "Orthogonalization", "Tests", "compare", "infer", "orthogonalize", "standardize"]
