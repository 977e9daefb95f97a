"""Four estimators from two choices: a regressor or a classifier, with ``lam`` given or cross-validated."""

from dataclasses import fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from jaxshrink.arrays import fetched
from jaxshrink.errors import InputError
from jaxshrink.fitting import verbs
from jaxshrink.fitting.results import Fit
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import posed
from jaxshrink.objectives import Binomial, Gaussian, GaussianPrior, LaplacePrior, Likelihood, Multinomial, Prior
from jaxshrink.sklearn import splits
from jaxshrink.tuning.cross_validation import cross_validate

PRIORS = {"ridge": GaussianPrior(), "lasso": LaplacePrior()}  # scikit-learn allows no object as a default
MODELS = "likelihood", "prior"
READING: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}


class _Estimator(BaseEstimator):
    """What all four share. The fields of the likelihood and the prior are nested parameters."""

    likelihood: Likelihood | None
    prior: Prior | str | None
    fit_intercept: bool
    lower: Any
    upper: Any
    tol: float | None
    fit_: Fit

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        for name in MODELS if deep else ():
            if is_dataclass(model := params[name]):
                params |= {f"{name}__{field.name}": getattr(model, field.name) for field in fields(model)}
        return params

    def set_params(self, **params: Any) -> Self:
        nested = {key: params.pop(key) for key in list(params) if key.startswith(("likelihood__", "prior__"))}
        super().set_params(**params)
        for key, value in nested.items():
            name, field = key.split("__", 1)
            model: Any = self._prior() if name == "prior" else self.likelihood
            if not is_dataclass(model) or field not in [own.name for own in fields(model)]:
                raise InputError(f"Invalid parameter {key!r}: {name}={model!r} has no setting {field!r}.")
            setattr(self, name, replace(model, **{field: value}))  # type: ignore[type-var]  # the caller's is unchanged
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _prior(self) -> Prior | None:
        return PRIORS[checks.one_of("prior", self.prior, PRIORS)] if isinstance(self.prior, str) else self.prior

    def _response(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        raise NotImplementedError

    def _arguments(self, X: Any, y: Any, sample_weight: Any, least: int = 1) -> dict[str, Any]:
        """The arguments that the verbs share. As scikit-learn has it, rows go by position and columns are numbers."""
        several = self.__sklearn_tags__().target_tags.multi_output
        X, y = validate_data(self, X, y, multi_output=several, ensure_min_samples=least, **READING)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        y, likelihood = self._response(y, weights)
        if hasattr(self, "feature_names_in_"):
            X = pd.DataFrame(X.toarray() if scipy.sparse.issparse(X) else X, columns=self.feature_names_in_, copy=False)
        models = {"likelihood": likelihood, "prior": self._prior(), "intercept": self.fit_intercept}
        return {"X": X, "y": y, "weights": weights, "lower": self.lower, "upper": self.upper, "tol": self.tol} | models

    def _keep(self, fit: Fit) -> Self:
        self.fit_ = fetched(fit)
        self.coef_, self.intercept_ = self.fit_.coef.T, self.fit_.intercept
        if is_classifier(self):
            self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return self

    def _predict(self, X: Any, kind: str) -> np.ndarray:
        check_is_fitted(self, "fit_")
        return self.fit_.predict(validate_data(self, X, reset=False, **READING), kind=kind)


class _Regressor(RegressorMixin, _Estimator):
    def predict(self, X: Any) -> np.ndarray:
        """The mean response: (n,), or (n, K) for K responses."""
        return self._predict(X, "mean")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.likelihood is None or getattr(self.likelihood, "least_squares", False)
        return tags

    def _response(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        if getattr(self.likelihood, "eta_shape", ()):
            raise InputError(f"{type(self.likelihood).__name__} needs a classifier. Use ShrinkClassifier.")
        return y, Gaussian() if self.likelihood is None else self.likelihood


class _Classifier(ClassifierMixin, _Estimator):
    def predict(self, X: Any) -> np.ndarray:
        """The most probable class (n,)."""
        places = self._predict(X, "class")
        return self.classes_[places]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability (n, K) of each of ``classes_``."""
        mean = self._predict(X, "mean")
        return mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])

    def decision_function(self, X: Any) -> np.ndarray:
        """The linear predictor: (n, K), or for two classes (n,), in favour of the second."""
        eta = self._predict(X, "link")
        return eta[:, 1] - eta[:, 0] if eta.shape[1:] == (2,) else eta

    def _response(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        check_classification_targets(y)
        self.classes_ = np.unique(y[weights > 0])
        if (count := len(self.classes_)) < 2:
            raise InputError(
                f"y must have at least two classes among the rows that have weight, but has {count} class."
            )
        likelihood = self.likelihood or (Binomial() if count == 2 else Multinomial())
        if isinstance(likelihood, Likelihood) and not likelihood.classifies:
            raise InputError(f"{type(likelihood).__name__} has no classes. Use ShrinkRegressor.")
        if getattr(likelihood, "n_classes", None) not in (None, count):
            raise InputError(f"y has {count} classes, but n_classes differs. Leave n_classes out.")
        return np.where(weights > 0, np.searchsorted(self.classes_, y), 0), likelihood


class _Given(_Estimator):
    def __init__(
        self,
        likelihood: Likelihood | None = None,
        prior: Prior | str | None = "ridge",
        *,
        lam: float = 1.0,
        fit_intercept: bool = True,
        lower: Any = None,
        upper: Any = None,
        tol: float | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.prior = prior
        self.lam = lam
        self.fit_intercept = fit_intercept
        self.lower = lower
        self.upper = upper
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to ``X`` (n, p) and ``y``. A row of weight 2 counts twice."""
        lam = None if self.prior is None else self.lam
        return self._keep(verbs.fit(**self._arguments(X, y, sample_weight), lam=lam))


class _CrossValidated(_Estimator):
    def __init__(
        self,
        likelihood: Likelihood | None = None,
        prior: Prior | str = "ridge",
        *,
        lams: Any = None,
        cv: Any = 5,
        loss: Any = "deviance",
        rule: str = "min",
        fit_intercept: bool = True,
        lower: Any = None,
        upper: Any = None,
        tol: float | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.prior = prior
        self.lams = lams
        self.cv = cv
        self.loss = loss
        self.rule = rule
        self.fit_intercept = fit_intercept
        self.lower = lower
        self.upper = upper
        self.tol = tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose ``lam``, and fit to all of ``X`` (n, p) and ``y`` with it. ``groups`` (n,) is for the splitter."""
        checks.one_of("rule", self.rule, ("min", "1se"))
        arguments = self._arguments(X, y, sample_weight, least=2)
        folds: Any = 5 if self.cv is None else self.cv
        if not isinstance(folds, Integral):
            rows = np.arange(len(arguments["y"]))
            pairs = [(rows[train], rows[test]) for train, test in check_cv(folds).split(X, y, groups)]
            folds = splits.as_folds(pairs, len(rows))
        elif groups is not None:
            raise InputError("groups is for a splitter. Pass one as cv, such as GroupKFold().")
        if folds is None:
            with posed(**fetched(arguments), as_stored=scipy.sparse.issparse(arguments["X"])) as call:
                result: Any = call.backend.deliver(splits.validate(call, self.lams, pairs, self.loss))
        else:
            result = cross_validate(**arguments, lams=self.lams, folds=folds, loss=self.loss)
        self._keep(result.best if self.rule == "min" else result.best_1se)
        self.cv_result_, self.lam_ = result, self.fit_.lam
        return self


class ShrinkRegressor(_Regressor, _Given):
    """`jaxshrink.fit` as a regressor.

    Args:
        likelihood: None for `Gaussian`, which also takes several responses.
        prior: A `Prior`, ``"ridge"``, ``"lasso"``, or None for maximum likelihood. Its fields are nested parameters,
            such as ``prior__l1_ratio``.
        lam: The prior's weight against the sum, not the mean, of the rows' losses. It is ignored with no prior.
        fit_intercept: `fit`'s ``intercept``. ``lower``, ``upper`` and ``tol`` are also `fit`'s.

    Attributes:
        coef_: (p,), or (K, p) for K responses.
        intercept_: () or (K,).
        fit_: The `Fit`.

    Example:
        >>> ShrinkRegressor(prior=GaussianPrior(scale=1), lam=2).fit([[0], [1], [2], [3]], [1, 3, 2, 6]).coef_.round(6)
        array([1.])
    """


class ShrinkClassifier(_Classifier, _Given):
    """`jaxshrink.fit` as a classifier, with the arguments of `ShrinkRegressor`.

    Args:
        likelihood: None for `Binomial` with two classes and `Multinomial` with more.

    Attributes:
        classes_: (K,), in sorted order.
        coef_: (1, p) for `Binomial`, or (K, p).
        intercept_: (1,) or (K,).
        fit_: The `Fit`, whose classes are places in ``classes_``.
    """


class ShrinkRegressorCV(_Regressor, _CrossValidated):
    """`ShrinkRegressor` with ``lam`` chosen by `jaxshrink.cross_validate`, whose ``lams`` and ``loss`` it takes.

    Args:
        cv: A count of shuffled folds, any splitter, or pairs of training and test rows.
        rule: ``"min"`` for the least loss, or ``"1se"`` for the largest lam within one standard error of it.

    Attributes:
        lam_: The chosen lam: (), or (K,) for K responses.
        cv_result_: The curve, with ``lams``, ``mean``, ``se``, both choices and the ``path``.
    """


class ShrinkClassifierCV(_Classifier, _CrossValidated):
    """`ShrinkClassifier` with ``lam`` chosen as by `ShrinkRegressorCV`. A count of folds is stratified by class."""
