"""Tables of tests, intervals and coefficients."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import fdtrc

from jaxshrink import printing
from jaxshrink.fitting.display import field_shapes, is_plain
from jaxshrink.objectives import ScaledPrior
from jaxshrink.printing import Columns, number
from jaxshrink.pytrees import PyTree, static

if TYPE_CHECKING:
    from jaxshrink.inference.results import Inference

ALL_ROWS = 10**6
STARS = {0.001: "***", 0.01: "**", 0.05: "*", 0.1: "."}
LEGEND = "Signif. codes: 0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"


class Summary(str):
    """Text that shows as itself at a prompt, and with HTML tables in a notebook."""

    parts: tuple[str | Columns, ...]

    @classmethod
    def of(cls, *parts: str | Columns, most_rows: int = ALL_ROWS) -> Self:
        summary = cls("\n".join(part if isinstance(part, str) else printing.table(part, most_rows) for part in parts))
        summary.parts = parts
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(
            printing.html(part) if isinstance(part, str) else printing.html_table(part, self.count("\n"))
            for part in self.parts
            if part
        )


class Tests(PyTree):
    """One test, or an entry for each of ``names``.

    Attributes:
        statistic: F on ``df`` and ``df_residual`` degrees of freedom where the dispersion is estimated. Otherwise
            chi-squared on ``df``, and ``df_residual`` is None.
        signed_root: For one parameter, the statistic's root with the sign of the estimate less the value tested, to
            be read as t or z. NaN for several, and from `compare`.
    """

    statistic: Any
    df: Any
    p_value: Any
    signed_root: Any
    df_residual: Any
    names: tuple[str, ...] = static()
    method: str = static()

    __test__ = False  # pytest would collect it by its name

    def to_frame(self) -> Any:
        """A pandas frame with a row for each test."""
        fields = "statistic", "df", "p_value", "signed_root"
        return printing.frame({"": self.names} | {name: np.atleast_1d(getattr(self, name)) for name in fields})

    def _summary(self) -> Summary:
        statistic, df, p_value, roots = np.atleast_1d(self.statistic, self.df, self.p_value, self.signed_root)
        title, letter = ("Wald test" if self.method == "wald" else "Likelihood-ratio test"), "Chisq"
        if self.df_residual is not None:
            title, letter = f"F test, with {_count(self.df_residual)} residual degrees of freedom", "F"
        columns: dict[str, Any] = {"": self.names, "Df": df, letter: statistic}
        if not np.isnan(roots).all():
            columns["Signed root"] = ["" if np.isnan(root) else number(root) for root in roots]
        return Summary.of(title, columns | _p_columns(f"Pr(>{letter})", p_value))

    def __repr__(self) -> str:
        return str(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()


class Intervals(PyTree):
    """An ``estimate`` (n,) with its standard error, by the delta method if need be, and the ends of its interval."""

    estimate: Any
    se: Any
    lower: Any
    upper: Any
    names: tuple[str, ...] | None = static()

    def _columns(self) -> Columns:
        values = {name: np.asarray(getattr(self, name)) for name in ("estimate", "se", "lower", "upper")}
        return {"": self.names or range(len(self.estimate))} | values

    def to_frame(self) -> Any:
        """A pandas frame with a row for each estimate."""
        return printing.frame(self._columns())

    def __repr__(self) -> str:
        return printing.text(self._columns()) if is_plain(self.estimate, 1) else field_shapes(self)

    def _repr_html_(self) -> str | None:
        return printing.html(self._columns()) if is_plain(self.estimate, 1) else None


def overview(inference: "Inference") -> Summary:
    """The coefficients alone, which takes no refit."""
    return Summary.of(f"Inference: {_title(inference)}", _coefficients(inference), most_rows=30)


def summary(inference: "Inference") -> Summary:
    """The layout of R's ``summary.lm`` for least squares, and of ``summary.glm`` for the rest."""
    fit = inference.fit
    lines = [] if _is_bayesian(inference) else ["---", LEGEND]
    lines += ["", *(_least_squares_lines if fit.likelihood.least_squares else _deviance_lines)(inference)]
    if not np.isnan(inference.aic):
        lines.append(f"AIC: {inference.aic:.2f}, BIC: {inference.bic:.2f}")
    if fit.likelihood.classifies:
        lines.append(f"Misclassification rate on these rows: {inference.misclassification:.4f}")
    if fit.prior is not None:
        lines.append(f"Effective number of parameters: {float(inference.leverage.sum()):.4g}")
    if dropped := fit.schema.dropped_rows:
        lines.append(f"({dropped} {'row' if dropped == 1 else 'rows'} dropped for missing values)")
    return Summary.of(_title(inference), "", _coefficients(inference), *lines)


def _is_bayesian(inference: "Inference") -> bool:
    return inference.fit.prior is not None and inference.fit.lam > 0 and not inference.cov_kind.startswith("hc")


def _title(inference: "Inference") -> str:
    fit, name = inference.fit, type(inference.fit.likelihood).__name__
    link = getattr(fit.likelihood, "link", None)
    notes = [fit.title.replace(name, f"{name} ({link})", 1) if isinstance(link, str) else fit.title]
    notes += [] if fit.prior is None else [f"lam {float(fit.lam):.4g}"]
    notes.append(f"{_count(inference.n_observations)} observations")
    notes += [f"against class {(fit.schema.classes or [0])[0]}"] if fit.likelihood.eta_shape else []
    notes += [f"{inference.weight_kind} weights"] if inference.weight_kind else []
    if inference.cov_kind != "fisher":
        notes.append("observed information" if inference.cov_kind == "observed" else f"{inference.cov_kind} sandwich")
    return ", ".join(notes)


def _coefficients(inference: "Inference") -> Columns:
    params, se, statistic, p_value = map(
        np.asarray, (inference.params, inference.se, inference.statistic, inference.p_value)
    )
    if _is_bayesian(inference):
        lower, upper = np.asarray(inference.confint()).T
        is_normal = inference.fit.likelihood.least_squares and isinstance(inference.fit.prior, ScaledPrior)
        centre = "Posterior mean" if is_normal else "Posterior mode"
        return {"": inference.names, centre: params, "Posterior sd": se, "2.5 %": lower, "97.5 %": upper}
    letter = "z" if inference.df_t is None else "t"
    statistics = {f"{letter} value": [f"{value:.3f}" if abs(value) < 1e5 else f"{value:.3g}" for value in statistic]}
    columns: dict[str, Any] = {"": inference.names, "Estimate": params, "Std. Error": se} | statistics
    return columns | _p_columns(f"Pr(>|{letter}|)", p_value)


def _least_squares_lines(inference: "Inference") -> list[str]:
    df, r_squared = float(inference.df_residual), float(inference.r_squared)
    sd, df_model = float(inference.internals.scale) ** 0.5, float(inference.df_null) - df
    if inference.df_t is None:
        return [f"Standard deviation of the errors taken to be {sd:.4g}", f"R-squared: {r_squared:z.4f}"]
    lines = [f"Residual standard error: {sd:.4g} on {_count(df)} degrees of freedom"]
    lines.append(
        f"Multiple R-squared: {r_squared:z.4f}, Adjusted R-squared: {float(inference.adjusted_r_squared):z.4f}"
    )
    fitted = np.asarray(inference.fitted)[np.asarray(inference.leverage) > 0]
    if sd <= 10 * np.finfo(fitted.dtype).eps * np.abs(fitted).max(initial=0):
        lines.append("The fit is exact to rounding, so the standard errors and tests mean nothing.")
    elif inference.fit.prior is None and not inference.cov_kind.startswith("hc") and df_model and r_squared < 1:
        F = max(r_squared, 0) / df_model / ((1 - r_squared) / df)
        degrees = f"{_count(df_model)} and {_count(df)} DF"
        lines.append(f"F-statistic: {F:.4g} on {degrees}, p-value: {_p(fdtrc(df_model, df, F))}")
    return lines


def _deviance_lines(inference: "Inference") -> list[str]:
    how = "taken to be" if inference.df_t is None else "estimated as"
    return [
        f"(Dispersion {how} {float(inference.dispersion):.4g})",
        f"    Null deviance: {inference.null_deviance:.6g} on {_count(inference.df_null)} degrees of freedom",
        f"Residual deviance: {inference.deviance:.6g} on {_count(inference.df_residual)} degrees of freedom",
    ]


def _p_columns(heading: str, p_values: np.ndarray) -> dict[str, Any]:
    stars = [next((mark for limit, mark in STARS.items() if p < limit), "").ljust(3) for p in p_values]
    return {heading: list(map(_p, p_values)), " ": stars}


def _p(value: float) -> str:
    return "< 2e-16" if value < 2e-16 else f"{value:.3g}"


def _count(value: Any) -> str:
    return f"{float(value):.2f}".rstrip("0").rstrip(".")
