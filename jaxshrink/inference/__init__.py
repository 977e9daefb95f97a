"""Standard errors, intervals and tests."""

from jaxshrink.inference.columns import Orthogonalization, orthogonalize, standardize

__all__ = ["Orthogonalization", "orthogonalize", "standardize"]
