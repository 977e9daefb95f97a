"""An `Inference`, as users meet it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshrink import printing
from jaxshrink.arrays import fetched, namespace
from jaxshrink.errors import InputError
from jaxshrink.fitting.display import field_shapes, is_plain
from jaxshrink.fitting.results import Fit, mean_response
from jaxshrink.inference import hypotheses, reports
from jaxshrink.inference.covariance import Coordinates
from jaxshrink.inference.distributions import critical_value
from jaxshrink.inference.reports import Intervals, Summary, Tests
from jaxshrink.inference.rows import mean_slopes
from jaxshrink.inputs import checks, storage, tables
from jaxshrink.inputs.call import Backend
from jaxshrink.inputs.problem import Problem
from jaxshrink.objectives import POSITIVE, Domain
from jaxshrink.pytrees import PyTree, static

LEVEL = Domain("above 0 and below 1, such as 0.95", lambda x: (x > 0) & (x < 1))


class Internals(NamedTuple):
    """What refits and new rows need."""

    problem: Problem
    coordinates: Coordinates
    inner: Any  # the covariance in those coordinates
    scale: Any  # a rise in the deviance, divided by this, is a chi-squared statistic
    max_iter: Any


class Inference(PyTree):
    """A fit with its uncertainty. It has k parameters, the intercept first.

    With K classes the parameters are those of each later class less those of the first, class by class, and ``fitted``
    and both kinds of residuals are (n, K).

    Attributes:
        params: (k,), as are ``se``, ``statistic`` and ``p_value``. Under a prior, the posterior mode.
        cov: (k, k).
        statistic: ``params / se``: t where the dispersion is estimated, and otherwise z.
        dispersion: Pearson's statistic over ``df_residual`` where it is estimated, and otherwise 1.
        log_likelihood: With all constants. NaN for `Tweedie` and for sampling weights, as are ``aic`` and ``bic``.
        n_observations: The sum of the weights if they are counts, and otherwise the number of rows with weight.
        df_residual: That, less k; or under a prior, less the sum of the leverages.
        fitted: (n,), the means, or the linear predictors if the likelihood has no ``mean``.
        residuals: (n,), ``y - fitted``.
        standardized_residuals: (n,), Pearson's residuals over ``sqrt(dispersion * (1 - leverage))``, as R's
            ``rstandard``. They are 0 at weight 0, and NaN at leverage 1.
        leverage: (n,), the diagonal of the hat matrix. A row that counts as several has the sum of theirs.
    """

    fit: Fit
    params: Any
    cov: Any
    se: Any
    statistic: Any
    p_value: Any
    dispersion: Any
    log_likelihood: Any
    aic: Any
    bic: Any
    n_observations: Any
    df_residual: Any
    fitted: Any
    residuals: Any
    standardized_residuals: Any
    leverage: Any
    internals: Internals
    cov_kind: str = static()
    weight_kind: str | None = static()

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters' names (k,)."""
        names = ("(intercept)",) * self.fit.schema.has_intercept + self.fit.names
        if not self.fit.likelihood.eta_shape:
            return names
        classes = self.fit.schema.classes or range(self.fit.likelihood.eta_shape[0])
        return tuple(f"{label}: {name}" for label in classes[1:] for name in names)

    @property
    def status(self) -> Any:
        """A `Status`. Only under a transformation is it ever not OK, and then the numbers are NaN."""
        return self.fit.status

    @property
    def deviance(self) -> Any:
        """The residual deviance: for `Gaussian`, the weighted residual sum of squares."""
        return self.fit.deviance

    @property
    def null_deviance(self) -> Any:
        """The deviance of the model with only the intercept and the offset, which is fitted when this is read."""
        return hypotheses.deviance_with(self, columns=[], intercept=self.fit.schema.has_intercept)

    @property
    def r_squared(self) -> Any:
        """The share of the null deviance that the columns explain, which for `Gaussian` is R squared."""
        with np.errstate(all="ignore"):
            return 1 - self.deviance / self.null_deviance

    @property
    def adjusted_r_squared(self) -> Any:
        """`r_squared` with each deviance taken per degree of freedom."""
        return 1 - (1 - self.r_squared) * self.df_null / self.df_residual

    @property
    def df_null(self) -> Any:
        """The degrees of freedom of `null_deviance`."""
        n_intercepts = max(self.fit.likelihood.eta_shape, default=2) - 1
        return self.n_observations - self.fit.schema.has_intercept * n_intercepts

    @property
    def df_t(self) -> Any:
        """The degrees of freedom of t and F, or None where the dispersion is known and tests use z and chi-squared."""
        return self.df_residual if self.fit.likelihood.estimates_dispersion else None

    @property
    def misclassification(self) -> Any:
        """The weighted share of the training cases that are not in their most probable class."""
        likelihood, (y, weights) = self.fit.likelihood, (self.internals.problem.y, self.internals.problem.weights)
        if not likelihood.classifies:
            raise InputError(f"{type(likelihood).__name__} has no classes. Use Binomial or Multinomial.")
        wrong = self.fitted.argmax(-1) != y if likelihood.eta_shape else abs(y - (self.fitted > 0.5))
        # The product with the deviance's zero keeps a failed fit's NaN.
        return (weights * wrong).sum(-1) / weights.sum(-1) + 0 * self.deviance

    def confint(self, level: float = 0.95, method: str = "wald") -> Any:
        """The ends (k, 2) of each parameter's confidence interval, or under a prior its credible interval.

        Args:
            method: ``"wald"`` is symmetric about the estimate. ``"profile"`` holds the values that a likelihood-ratio
                test does not reject, and refits the model to find them.
        """
        if checks.one_of("method", method, ("wald", "profile")) == "profile":
            return hypotheses.profile_intervals(self, self._critical(level))
        reach = (self._critical(level) * self.se.T).T
        return namespace(reach).stack([self.params - reach, self.params + reach], axis=-1)

    def odds_ratios(self, level: float = 0.95, method: str = "wald") -> Intervals:
        """``exp(params)`` and its intervals: the factor by which a unit of each column multiplies the odds."""
        likelihood = self.fit.likelihood
        if getattr(likelihood, "link", None) != "logit" and not likelihood.shift_invariant:
            raise InputError("Only a logit link has odds ratios. Use Binomial(), or exponentiate confint() yourself.")
        xp = namespace(self.params)
        with np.errstate(over="ignore"):
            ratios, ends = xp.exp(self.params), xp.exp(self.confint(level, method))
        return Intervals(ratios, ratios * self.se, ends[..., 0], ends[..., 1], self.names)

    def predict(
        self,
        X: Any,
        offset: Any = None,
        kind: str = "mean",
        *,
        interval: str = "confidence",
        level: float = 0.95,
        weights: Any = None,
    ) -> Intervals:
        """The ``"mean"`` or the ``"link"`` at new rows, with its standard error and an interval.

        Args:
            interval: ``"confidence"`` for the mean itself, made on the link's scale so that it stays in range; or for
                a Gaussian model ``"prediction"``, for a new response.
            weights: () or (n,), the new responses' precisions, which a fit with precision weights needs.
        """
        likelihood = self.fit.likelihood
        checks.one_of("kind", kind, ("mean", "link"))
        is_new = checks.one_of("interval", interval, ("confidence", "prediction")) == "prediction"
        if likelihood.eta_shape:
            raise InputError("Intervals at new rows need one linear predictor. Use .fit.predict for the estimates.")
        if is_new and not likelihood.least_squares:
            raise InputError("Prediction intervals need a Gaussian likelihood. Use interval='confidence'.")
        if is_new and weights is None and self.weight_kind == "precision":
            raise InputError("The fit had precision weights, so a prediction interval needs the new rows' weights too.")
        backend = Backend.of(X, offset, weights, self.params)
        with backend.computing():
            eta = self.fit.predict(X, offset, "link")
            Q = self.internals.coordinates.columns(
                storage.gathered(tables.read_like(X, self.fit.schema, backend.dtype).X)
            )
            variance = ((Q @ self.internals.inner) * Q).sum(1)
            if is_new:
                weights = checks.numbers("weights", 1 if weights is None else weights, backend.dtype)
                weights = checks.require("weights", checks.one_or_each("weights", weights, len(Q), "row"), POSITIVE)
                variance = variance + self.internals.scale / weights
            xp, se = namespace(eta, variance), variance**0.5
            values = eta + self._critical(level) * se * np.array([[0], [-1], [1]], backend.dtype)
            if kind == "mean":
                values, se = fetched(mean_response(likelihood, values)), se * abs(fetched(mean_slopes(likelihood, eta)))
            return backend.deliver(Intervals(values[0], se, xp.min(values, 0), xp.max(values, 0), None))

    def test(self, names: str | int | Sequence[str | int], value: Any = 0.0, method: str = "wald") -> Tests:
        """The test that the parameters with these ``names`` or indices, or this term's, all equal their ``value``.

        Args:
            method: ``"wald"`` uses ``cov``. ``"lr"`` refits with the parameters held, and compares deviances.
        """
        return hypotheses.test(self, names, value, checks.one_of("method", method, ("wald", "lr")))

    def drop1(self) -> Tests:
        """`compare` with the model that lacks each term in turn, except those that an interaction contains."""
        return hypotheses.drop1(self)

    def summary(self) -> Summary:
        """The table of coefficients, and the measures of fit."""
        hypotheses.require_values(self, "summary")
        return reports.summary(self)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame of each parameter's estimate, standard error, statistic, p-value and interval."""
        hypotheses.require_values(self, "to_frame")
        lower, upper = self.confint(level).T
        tests = {"estimate": self.params, "se": self.se, "statistic": self.statistic, "p_value": self.p_value}
        return printing.frame({"": self.names} | tests | {"lower": lower, "upper": upper})

    def _critical(self, level: float) -> Any:
        return critical_value(float(checks.scalar("level", level, float, LEVEL)), self.df_t)

    def __repr__(self) -> str:
        return str(reports.overview(self)) if is_plain(self.params, 1) else field_shapes(self)

    def _repr_html_(self) -> str | None:
        return reports.overview(self)._repr_html_() if is_plain(self.params, 1) else None
