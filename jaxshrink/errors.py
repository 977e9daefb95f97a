"""The ways in which a call can fail."""

from enum import IntEnum


class InputError(ValueError):
    """An argument cannot be used as given."""


class NoSolutionError(ValueError):
    """The data and the prior do not determine a single, finite estimate."""


class ConvergenceError(RuntimeError):
    """The solver stopped before its answer met the tolerance."""


class Status(IntEnum):
    """How a fit ended. Only under a JAX transformation, where nothing can be raised, is it ever not `OK`."""

    OK = 0
    NOT_CONVERGED = 1  # raise `max_iter`, or strengthen the prior
    NO_SOLUTION = 2  # separated classes or dependent columns: add a prior
    TOO_MANY_ACTIVE = 3  # the non-zero coefficients outgrew the working set: raise `max_active`
    BAD_INPUT = 4  # the same call outside the transformation names the cause
