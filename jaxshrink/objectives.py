"""Likelihoods and priors. Each is written once, as a log density, and autodiff supplies every derivative."""

from collections.abc import Callable
from dataclasses import MISSING, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, log_ndtr, xlogy

from jaxshrink.errors import InputError
from jaxshrink.pytrees import PyTree, static


class Domain(NamedTuple):
    """The values that a setting or a response may take, in words and as an elementwise test."""

    words: str
    contains: Callable[[Any], Any]


REAL = Domain("finite", lambda x: abs(x) < np.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Domain("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
UNIT_INTERVAL = Domain("between 0 and 1", lambda x: (x >= 0) & (x <= 1))


def setting(default: Any = MISSING, domain: Domain = REAL, per: str | None = None) -> Any:
    """A numeric field that the verbs check: one number, or else one ``per`` "column", "group" or "pair" of columns."""
    return field(default=default, metadata={"domain": domain, "per": per})


class Likelihood(PyTree):
    """The distribution of one row's response given its linear predictor.

    A subclass writes `log_prob`, and may write `mean`, `saturated` and `variance`. Its settings are annotated fields.

    Example:
        >>> class Logistic(Likelihood):
        ...     width: float = 1.0
        ...     def log_prob(self, eta, y):
        ...         return jax.scipy.stats.logistic.logpdf(y, eta, self.width)
    """

    support: ClassVar[Domain] = REAL
    classifies: ClassVar[bool] = False  # the response holds labels
    least_squares: ClassVar[bool] = False  # log_prob is a constant less a multiple of (y - eta)**2
    shift_invariant: ClassVar[bool] = False  # adding one number to all of a row's linear predictors changes nothing

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "log_prob" in vars(cls) and "least_squares" not in vars(cls):
            cls.least_squares = False  # a new density cannot inherit a claim about the old one

    def log_prob(self, eta: Array, y: Array) -> Array:
        """Log density of the scalar ``y`` at ``eta``, of shape `eta_shape`. An unknown dispersion is taken as 1."""
        raise InputError(f"{type(self).__name__} must define log_prob(self, eta, y).")

    def mean(self, eta: Array) -> Array:
        """The expected response at ``eta``: the inverse link."""
        raise InputError(f"{type(self).__name__} does not define mean(self, eta). Define it, or use kind='link'.")

    def variance(self, mean: Array) -> Array:
        """The variance of a response with this ``mean``, at dispersion 1."""
        raise InputError(f"{type(self).__name__} does not define variance(self, mean).")

    def saturated(self, y: Array) -> Array:
        """The most that `log_prob` can be for ``y``."""
        return jnp.zeros_like(y)

    def deviance(self, eta: Array, y: Array) -> Array:
        """One row's share of the deviance."""
        return 2 * (self.saturated(y) - self.log_prob(eta, y))

    def log_prob_at(self, eta: Array, y: Array, dispersion: Array) -> Array:
        """`log_prob` with all its constants at an estimated ``dispersion``; NaN if it has no closed form."""
        return jnp.full_like(y, jnp.nan)

    @property
    def estimates_dispersion(self) -> bool:
        """Whether the dispersion is unknown, and so estimated after the fit."""
        return False

    @property
    def eta_shape(self) -> tuple[int, ...]:
        """The shape of one row's linear predictor: () or (K,)."""
        return ()

    def defines(self, method: str) -> bool:
        """Whether this likelihood has its own version of an optional method."""
        return getattr(type(self), method) is not getattr(Likelihood, method)


class Gaussian(Likelihood):
    """Normal errors about the linear predictor. The deviance is the residual sum of squares.

    Args:
        sigma: The errors' standard deviation. If None, the fit takes it as 1 and inference estimates it.
    """

    sigma: Any = setting(None, POSITIVE)

    least_squares = True

    def log_prob(self, eta: Array, y: Array) -> Array:
        return self.log_prob_at(eta, y, self.variance(eta))

    def log_prob_at(self, eta: Array, y: Array, dispersion: Array) -> Array:
        return -((y - eta) ** 2 / dispersion + jnp.log(2 * jnp.pi * dispersion)) / 2

    def mean(self, eta: Array) -> Array:
        return eta

    def variance(self, mean: Array) -> Array:
        return jnp.ones_like(mean) * (1 if self.sigma is None else self.sigma**2)

    def saturated(self, y: Array) -> Array:
        return self.log_prob(y, y)

    def deviance(self, eta: Array, y: Array) -> Array:
        return (y - eta) ** 2 if self.least_squares else super().deviance(eta, y)

    @property
    def estimates_dispersion(self) -> bool:
        return self.sigma is None


def _logit(eta: Array) -> tuple[Array, Array]:
    # Both tails share one exponential, and `where` keeps every derivative right at 0, as `abs` would not.
    above, below = jnp.where(eta > 0, eta, 0), jnp.where(eta > 0, 0, eta)
    normalizer = jnp.log1p(jnp.exp(below - above))
    return below - normalizer, -above - normalizer


def _probit(eta: Array) -> tuple[Array, Array]:
    return log_ndtr(eta, series_order=10), log_ndtr(-eta, series_order=10)


def _cloglog(eta: Array) -> tuple[Array, Array]:
    # Each formula sees only the range where it keeps its digits, so the unused ones cannot spoil a derivative.
    series = eta - jnp.exp(jnp.minimum(eta, -10)) / 2 + jnp.exp(2 * jnp.minimum(eta, -10)) / 24
    unlikely = jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(eta, -13, 1))))
    likely = jnp.log1p(-jnp.exp(-jnp.exp(jnp.clip(eta, -1, 7))))
    # Continued as a line where the exponential would overflow.
    edge = jnp.log(jnp.finfo(jnp.result_type(eta, float)).max) / 2
    hazard = jnp.exp(jnp.minimum(eta, edge)) * (1 + jnp.maximum(eta - edge, 0))
    return jnp.where(eta < -12, series, jnp.where(eta < 0, unlikely, likely)), -hazard


_LOG_SUCCESS_AND_FAILURE = {"logit": _logit, "probit": _probit, "cloglog": _cloglog}


class Binomial(Likelihood):
    """Two labels, the last in sorted order being the success; or proportions, with the trials as weights.

    Args:
        link: "logit", "probit" or "cloglog".
    """

    link: str = static(default="logit")

    support = UNIT_INTERVAL
    classifies = True

    def __post_init__(self) -> None:
        if self.link not in _LOG_SUCCESS_AND_FAILURE:
            raise InputError(f"link must be 'logit', 'probit' or 'cloglog', not {self.link!r}.")

    def log_prob(self, eta: Array, y: Array) -> Array:
        success, failure = _LOG_SUCCESS_AND_FAILURE[self.link](eta)
        return y * success + (1 - y) * failure

    def mean(self, eta: Array) -> Array:
        return jnp.exp(_LOG_SUCCESS_AND_FAILURE[self.link](eta)[0])

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def saturated(self, y: Array) -> Array:
        return _x_log_x(y) + _x_log_x(1 - y)


class Multinomial(Likelihood):
    """One of K classes, with probabilities ``softmax(eta)``. Coefficients that no prior pins sum to 0 over classes.

    Args:
        n_classes: K, for labels 0 to K - 1. If None the labels are read from ``y``, which needs its values.
    """

    n_classes: int | None = static(default=None)

    support = Domain("a whole number from 0", lambda y: (y >= 0) & (y % 1 == 0))
    classifies = True
    shift_invariant = True

    def log_prob(self, eta: Array, y: Array) -> Array:
        return jnp.where(jnp.arange(len(eta)) == y, jax.nn.log_softmax(eta), 0).sum()

    def mean(self, eta: Array) -> Array:
        return jax.nn.softmax(eta)

    @property
    def eta_shape(self) -> tuple[int, ...]:
        return (self.n_classes or 0,)


class Poisson(Likelihood):
    """Counts or rates, with mean and variance ``exp(eta)``."""

    support = NON_NEGATIVE

    def log_prob(self, eta: Array, y: Array) -> Array:
        return y * eta - jnp.exp(eta) - gammaln(y + 1)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def variance(self, mean: Array) -> Array:
        return mean

    def saturated(self, y: Array) -> Array:
        return _x_log_x(y) - y - gammaln(y + 1)


class NegativeBinomial(Likelihood):
    """Overdispersed counts, with mean ``mu = exp(eta)`` and variance ``mu + mu**2 / size``.

    Args:
        size: The shape of the gamma distribution that mixes the Poisson rates.
    """

    size: Any = setting(domain=POSITIVE)

    support = NON_NEGATIVE

    def log_prob(self, eta: Array, y: Array) -> Array:
        odds = eta - jnp.log(self.size)
        return self._log_coefficient(y) + y * log_sigmoid(odds) + self.size * log_sigmoid(-odds)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def variance(self, mean: Array) -> Array:
        return mean * (1 + mean / self.size)

    def saturated(self, y: Array) -> Array:
        return jnp.where(y > 0, self.log_prob(jnp.log(jnp.where(y > 0, y, 1)), y), 0)

    def _log_coefficient(self, y: Array) -> Array:
        return gammaln(y + self.size) - gammaln(y + 1) - gammaln(self.size)


class Gamma(Likelihood):
    """Positive amounts, with mean ``mu = exp(eta)`` and variance proportional to ``mu**2``."""

    support = POSITIVE

    def log_prob(self, eta: Array, y: Array) -> Array:
        return -y * jnp.exp(-eta) - eta

    def log_prob_at(self, eta: Array, y: Array, dispersion: Array) -> Array:
        shape = 1 / dispersion
        return shape * (self.log_prob(eta, y) + jnp.log(shape * y)) - jnp.log(y) - gammaln(shape)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def variance(self, mean: Array) -> Array:
        return mean**2

    def saturated(self, y: Array) -> Array:
        return self.log_prob(jnp.log(y), y)

    @property
    def estimates_dispersion(self) -> bool:
        return True


class Tweedie(Likelihood):
    """Non-negative amounts with exact zeros: mean ``mu = exp(eta)``, variance proportional to ``mu**power``.

    `log_prob` leaves out the normalising series, which does not depend on ``eta``.

    Args:
        power: Strictly between 1 (`Poisson`) and 2 (`Gamma`).
    """

    power: Any = setting(domain=Domain("strictly between 1 (Poisson) and 2 (Gamma)", lambda x: (x > 1) & (x < 2)))

    support = NON_NEGATIVE

    def log_prob(self, eta: Array, y: Array) -> Array:
        low, high = 1 - self.power, 2 - self.power
        return y * jnp.exp(low * eta) / low - jnp.exp(high * eta) / high

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def variance(self, mean: Array) -> Array:
        return mean**self.power

    def saturated(self, y: Array) -> Array:
        return jnp.where(y > 0, self.log_prob(jnp.log(jnp.where(y > 0, y, 1)), y), 0)

    @property
    def estimates_dispersion(self) -> bool:
        return True


def _x_log_x(x: Array) -> Array:
    return xlogy(x, jnp.where(x > 0, x, 1))


class Prior(PyTree):
    """A log density on the coefficients. A subclass writes a smooth `log_prob`; its settings are annotated fields.

    With K classes or responses, the prior applies to each of the K columns of coefficients in turn.

    Example:
        >>> class RandomWalk(Prior):
        ...     def log_prob(self, coef):
        ...         return -jnp.sum(jnp.diff(coef) ** 2) / 2
    """

    def log_prob(self, coef: Array) -> Array:
        """Log density of ``coef`` (p,), up to a constant."""
        raise InputError(f"{type(self).__name__} must define log_prob(self, coef).")


class ScaledPrior(Prior):
    """A prior on ``u = (coef - mean) / scale`` whose penalty is a quadratic plus a weighted sum of norms.

    The solvers are fastest, and zeros exact, on this form. A subclass has a ``scale`` field, which is None for
    ``1 / sd(column)``, and writes `quadratic`, `slopes` or both.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "log_prob" in vars(cls):
            raise TypeError(f"{cls.__name__} must subclass Prior to define log_prob, or define quadratic and slopes.")

    def log_prob(self, coef: Array) -> Array:
        scale = self.setting("scale")
        if scale is None and self.standardizes:
            raise InputError("scale is None, which depends on X. Give a scale, or use the prior of a fit.")
        u = (jnp.asarray(coef) - self.setting("mean", 0.0)) / self.setting("scale", 1.0)
        quadratic, slopes = self.quadratic(u), self.slopes()
        norms = 0.0 if slopes is None else group_norms(slopes * u, self.group_index).sum()
        return -jnp.asarray(norms + (0.0 if quadratic is None else quadratic))

    def quadratic(self, u: Array) -> Array | None:
        """The part of the penalty that is a quadratic form in ``u`` (p,), if there is one."""
        return None

    def slopes(self) -> Array | None:
        """``a``, () or (p,), such that the rest of the penalty is the sum of each group's ``norm(a * u)``."""
        return None

    @property
    def group_index(self) -> np.ndarray | None:
        """Each column's group (p,), numbered from 0; None if every column is a group of its own."""
        return None

    @property
    def is_sparse(self) -> bool:
        """Whether the penalty has norms, which put coefficients exactly on the mean."""
        return type(self).slopes is not ScaledPrior.slopes

    @property
    def separable(self) -> bool:
        """Whether `quadratic` has no cross terms."""
        return True

    @property
    def standardizes(self) -> bool:
        """Whether the scale is left to the data."""
        return self.setting("scale") is None

    def setting(self, name: str, default: Any = None) -> Any:
        """A field as an array, or ``default`` if it is absent or None."""
        value = getattr(self, name, None)
        return default if value is None else jnp.asarray(value)

    def scaled(self, sd: Any) -> Self:
        """This prior with a scale of None filled in from the columns' standard deviations (p,)."""
        return replace(self, scale=1 / sd) if self.standardizes else self  # type: ignore[call-arg]


class GaussianPrior(ScaledPrior):
    """Ridge: the penalty is ``sum(factor * u**2) / 2``, or ``(coef - mean)' inv(cov) (coef - mean) / 2``.

    Args:
        mean: () or (p,). The coefficients shrink towards it.
        scale: () or (p,), in the coefficients' units. None takes ``1 / sd(column)``.
        factor: () or (p,). Multiplies each coefficient's penalty; 0 leaves it free.
        cov: (p, p), positive definite, in place of ``scale`` and ``factor``.
    """

    mean: Any = setting(0.0, per="column")
    scale: Any = setting(None, POSITIVE, per="column")
    factor: Any = setting(1.0, NON_NEGATIVE, per="column")
    cov: Any = setting(None, per="pair")

    def quadratic(self, u: Array) -> Array:
        if self.cov is None:
            return jnp.sum(self.setting("factor") * u**2) / 2
        return jnp.sum(solve_triangular(jnp.linalg.cholesky(self.setting("cov")), u, lower=True) ** 2) / 2

    @property
    def separable(self) -> bool:
        return self.cov is None

    @property
    def standardizes(self) -> bool:
        return self.scale is None and self.cov is None


class LaplacePrior(ScaledPrior):
    """The lasso: the penalty is ``sum(factor * abs(u))``. The arguments are those of `GaussianPrior`."""

    mean: Any = setting(0.0, per="column")
    scale: Any = setting(None, POSITIVE, per="column")
    factor: Any = setting(1.0, NON_NEGATIVE, per="column")

    def slopes(self) -> Array:
        return self.setting("factor")


class ElasticNetPrior(ScaledPrior):
    """The elastic net: ``l1_ratio`` times the lasso's penalty, plus ``1 - l1_ratio`` times ridge's."""

    l1_ratio: Any = setting(domain=UNIT_INTERVAL)
    mean: Any = setting(0.0, per="column")
    scale: Any = setting(None, POSITIVE, per="column")
    factor: Any = setting(1.0, NON_NEGATIVE, per="column")

    def quadratic(self, u: Array) -> Array:
        return (1 - self.l1_ratio) * jnp.sum(self.setting("factor") * u**2) / 2

    def slopes(self) -> Array:
        return self.l1_ratio * self.setting("factor")


class GroupLaplacePrior(ScaledPrior):
    """The group lasso: the penalty is the sum over groups of ``factor[g] * sqrt(size[g]) * norm(u[g])``.

    Args:
        groups: (p,), a label for each column; ``"terms"``, which makes each categorical or spline a group; or by name,
            as ``{column: label}`` or ``{label: [columns]}``, where a term left out is a group of its own.
        scale: () or (p,), in the coefficients' units. None takes ``1 / sd(column)``.
        factor: () or (groups,), in the sorted order of the labels; or ``{label: factor}``.
    """

    groups: Any = static()
    scale: Any = setting(None, POSITIVE, per="column")
    factor: Any = setting(1.0, NON_NEGATIVE, per="group")

    def __post_init__(self) -> None:
        # Static fields are hashed. Names are kept as pairs of a column and its label, until there are data to match.
        groups = self.groups
        if hasattr(groups, "items"):
            pairs = ([(x, k) for x in v] if isinstance(v, list | tuple | set) else [(k, v)] for k, v in groups.items())
            groups = frozenset(pair for own in pairs for pair in own)
        elif not isinstance(groups, frozenset) and not (isinstance(groups, str) and groups == "terms"):
            groups = tuple(np.ravel(groups).tolist())
        object.__setattr__(self, "groups", groups)

    def slopes(self) -> Array:
        factor, sizes = self.setting("factor"), np.bincount(self.group_index)
        return (factor * jnp.sqrt(sizes.astype(jnp.result_type(factor, float))))[self.group_index]

    @property
    def group_index(self) -> np.ndarray:
        if not isinstance(self.groups, tuple):
            raise InputError("groups goes by name, which depends on X. List the labels, or use the prior of a fit.")
        return np.unique(self.groups, return_inverse=True)[1]


def group_norms(values: Array, group_index: Any) -> Array:
    """The norm of each group of ``values`` (..., m), padded with zeros to (..., m), with derivative 0 at 0."""
    if group_index is None:
        return jnp.where(values == 0, 0, jnp.abs(values))
    squares = jnp.zeros_like(values).at[..., group_index].add(values**2)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
