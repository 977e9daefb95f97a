"""Plots of results. Each draws on ``ax``, or on a new figure, and returns the `Axes`."""

from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import ndtri

from jaxshrink.errors import InputError
from jaxshrink.extras import needs
from jaxshrink.fitting.results import Path
from jaxshrink.inputs import checks

with needs("matplotlib", extra="plots"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name is never markup
GUIDE: dict[str, Any] = {"color": "0.5", "linewidth": 0.8, "zorder": 1}
LABEL_POINTS = 9
LINE_POINTS = 1.35 * LABEL_POINTS
LONGEST_NAME = 32


def coefficient_path(
    path: Path,
    x: str = "lam",
    *,
    labels: int = 12,
    standardized: bool = False,
    output: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient along a path, with shrinkage easing from left to right.

    Args:
        x: ``"lam"``, ``"df"``, or ``"s"`` for the lasso's shrinkage fraction.
        labels: How many curves to colour and name, at most: those that grow largest on the prior's scale.
        standardized: Whether to divide by the prior's scale, which by default gives the effect of one sd of a column.
        output: Which class or response, if there are several. By default the first.
    """
    _require(path, "coefficient_path", "js.path or js.lars, or the path of a cross-validation", "coef", "lams")
    checks.one_of("x", x, ("lam", "df", "s"))
    k, title = _output(path, output)
    order = np.argsort(-np.asarray(path.lams), kind="stable")
    along = _column(getattr(path, {"lam": "lams", "df": "df", "s": "fraction"}[x]), k)[order]
    coef, scale = _column(path.coef, k, ndim=2)[order], getattr(path.prior, "scale", None)
    scaled = coef / np.asarray(1 if scale is None else scale)
    coef = scaled if standardized else coef

    ax = _axes(ax)
    sizes = np.nan_to_num(abs(scaled)).max(0)
    largest = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    named = np.sort(largest[: min(checks.whole("labels", labels, 0), _lines_of_text(ax))])
    ax.axhline(0, **GUIDE)
    ax.plot(along, coef[:, np.setdiff1d(largest, named)], color="0.75", linewidth=0.6)
    curves = [ax.plot(along, coef[:, j], label=_short(path.names[j]), marker="." * (len(along) == 1))[0] for j in named]
    if x == "lam":
        _lam_axis(ax, along)
    else:
        ax.set_xlabel("degrees of freedom" if x == "df" else "shrinkage fraction s")
    ax.margins(x=0)
    ax.set_ylabel("standardised coefficient" if standardized else "coefficient")
    if title:
        ax.set_title(title, **PLAIN)
    _name_ends(ax, curves)
    return ax


def cv_curve(result: Any, *, output: Any = None, ax: Axes | None = None) -> Axes:
    """Held-out loss against lam or subset size, with bars of one standard error and the choices marked.

    Args:
        result: From `cross_validate` or `leave_one_out`, or a cross-validation of subset sizes or the relaxed lasso.
        output: Which response, if there are several. By default the first.
    """
    _require(result, "cv_curve", "js.cross_validate or js.leave_one_out", "mean", "index_min")
    if hasattr(result, "gammas"):
        return _relaxed_curves(result, _axes(ax))
    k, title = _output(result.best, output) if np.ndim(result.mean) > 1 else _only(output)
    by_size = hasattr(result, "sizes")
    along, mean = np.asarray(result.sizes if by_size else result.lams), _column(result.mean, k)
    order, ax = np.argsort(along), _axes(ax)
    if hasattr(result, "se"):
        bars = _column(result.se, k)[order]
        ax.errorbar(along[order], mean[order], bars, fmt="o-", markersize=3, linewidth=1, ecolor="0.75")
    else:
        ax.plot(along[order], mean[order], label="leave-one-out")
    if getattr(result, "gcv", None) is not None:
        ax.plot(along[order], _column(result.gcv, k)[order], linestyle="-.", label="GCV")
    for field, words, style in (("index_min", "least loss", "--"), ("index_1se", "one-SE rule", ":")):
        if hasattr(result, field):
            at = along[np.ravel(getattr(result, field))[k]]
            label = f"{words}: size {at}" if by_size else f"{words}: lam {at:.4g}"
            ax.axvline(at, color="0.2", linewidth=1, linestyle=style, label=label)
    if by_size:
        _size_axis(ax)
    else:
        _lam_axis(ax, along)
    ax.set_ylabel(f"held-out {getattr(result, 'loss', 'loss')}")
    if title:
        ax.set_title(title, **PLAIN)
    ax.legend(fontsize=LABEL_POINTS, framealpha=0.95)
    return ax


def _relaxed_curves(result: Any, ax: Axes) -> Axes:
    lams, mean = np.asarray(result.lams), np.asarray(result.mean)
    order = np.argsort(lams)
    for gamma, curve in zip(result.gammas, mean, strict=True):
        ax.plot(lams[order], curve[order], linewidth=1, label=f"gamma {gamma:g}")
    for (row, column), words, marker in ((result.index_min, "least loss", "o"), (result.index_1se, "one-SE rule", "s")):
        ax.errorbar(lams[column], mean[row, column], result.se[row, column], fmt=marker, color="0.2", label=words)
    _lam_axis(ax, lams)
    ax.set_ylabel(f"held-out {result.loss}")
    ax.legend(fontsize=LABEL_POINTS, framealpha=0.95)
    return ax


def subset_criteria(subsets: Any, criterion: str = "rss", *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A criterion of the best subset of each size, with its least value ringed.

    Args:
        criterion: ``"rss"``, which only falls and so has no ring, ``"cp"``, ``"aic"`` or ``"bic"``.
        label: The curve's name in a legend, for several on one plot.
    """
    _require(subsets, "subset_criteria", "js.subsets", "selected", "rss")
    words = {"rss": "residual sum of squares", "cp": "Cp", "aic": "AIC", "bic": "BIC"}
    values = np.asarray(getattr(subsets, checks.one_of("criterion", criterion, words)))
    if np.isnan(values).all():
        raise InputError(f"{criterion} is not defined for these subsets. Plot another criterion.")
    ax = _axes(ax)
    (curve,) = ax.plot(subsets.sizes, values, "o-", markersize=4, label=label)
    if criterion != "rss":
        best = np.nanargmin(values)
        ax.plot(subsets.sizes[best], values[best], "o", markersize=12, fillstyle="none", color=curve.get_color())
    _size_axis(ax)
    ax.set_ylabel(words[criterion])
    if label is not None:
        ax.legend(fontsize=LABEL_POINTS)
    return ax


def intervals(
    inference: Any, level: float = 0.95, *, method: str = "wald", names: Any = None, ax: Axes | None = None
) -> Axes:
    """Each coefficient with its interval, from top to bottom.

    Args:
        method: As for `Inference.confint`.
        names: The parameters to show. By default all but the intercept, which is on a scale of its own.
    """
    _require(inference, "intervals", "js.infer", "params", "confint")
    known = list(inference.names)
    params = np.asarray(inference.params).ravel()
    if names is None:
        names = [name for name in known if not name.endswith("(intercept)")] or known
    shown = [known.index(checks.one_of("names", name, known)) for name in np.atleast_1d(names).tolist()]
    low, high = np.asarray(inference.confint(level, method)).reshape(-1, 2)[shown].T
    ax, rows = _axes(ax, height=np.clip(1 + 0.22 * len(shown), 2.2, 40)), np.arange(len(shown))
    ax.axvline(0, **GUIDE)
    (dots,) = ax.plot(params[shown], rows, "o", markersize=4)
    ax.update_datalim([(end, 0) for end in (*low, *high) if np.isfinite(end)])
    ax.autoscale_view()
    # An interval with no end runs to the edge.
    ends = (np.clip(end, *ax.set_xlim(ax.get_xlim())) for end in (low, high))
    ax.hlines(rows, *ends, color=dots.get_color())
    ticks = rows[:: -(-len(rows) // _lines_of_text(ax))]
    ax.set_yticks(ticks, [_short(known[shown[row]]) for row in ticks], fontsize=LABEL_POINTS, **PLAIN)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"estimate and {100 * level:g}% interval", **PLAIN)
    return ax


def residuals(inference: Any, kind: str = "fitted", *, ax: Axes | None = None) -> Axes:
    """A diagnostic plot of the residuals.

    Args:
        kind: ``"fitted"`` for residuals against fitted values. The others standardise the residuals: ``"qq"`` sets
            them against normal quantiles, ``"scale"`` the roots of their sizes against fitted values, and
            ``"leverage"`` against leverage.
    """
    _require(inference, "residuals", "js.infer", "residuals", "leverage")
    checks.one_of("kind", kind, ("fitted", "qq", "scale", "leverage"))
    if np.ndim(inference.fitted) > 1:
        raise InputError("residuals needs one fitted value for each row, but this model has one for each class.")
    # A row of leverage 1 is fitted exactly whatever its response, so it has no standardised residual.
    kept = np.isfinite(inference.standardized_residuals) | (kind == "fitted")
    kept = np.asarray(kept & (inference.internals.problem.weights > 0))
    if not kept.any():
        raise InputError("The fit is exact, so its residuals cannot be standardised. Use kind='fitted'.")
    fitted, raw, standard, leverage = (
        np.asarray(getattr(inference, name))[kept]
        for name in ("fitted", "residuals", "standardized_residuals", "leverage")
    )
    words = "standardised residual"
    x, y, x_words, y_words = {
        "fitted": (fitted, raw, "fitted value", "residual"),
        "qq": (ndtri((np.arange(len(raw)) + 0.5) / len(raw)), np.sort(standard), "normal quantile", words),
        "scale": (fitted, np.sqrt(abs(standard)), "fitted value", f"√|{words}|"),
        "leverage": (leverage, standard, "leverage", words),
    }[kind]
    ax = _axes(ax)
    ax.plot(x, y, "o", markersize=4 if len(x) < 1000 else 1.5, markeredgewidth=0, alpha=0.7)
    if kind != "scale":
        ax.axline((x.mean(), 0), slope=int(kind == "qq"), **GUIDE)
    if kind in ("fitted", "scale") and len(x) >= 30:
        bins = np.array_split(np.argsort(x), min(10, len(x) // 10))
        ax.plot([x[own].mean() for own in bins], [y[own].mean() for own in bins], color="C3", linewidth=1)
    ax.set(xlabel=x_words, ylabel=y_words)
    return ax


def _require(result: Any, plot: str, source: str, *fields: str) -> None:
    if not all(field in dir(result) for field in fields):
        raise InputError(f"{plot} draws a result of {source}, not a {type(result).__name__}.")


def _axes(ax: Axes | None, height: float = 4.2) -> Axes:
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def _output(fitted: Any, output: Any) -> tuple[int, str]:
    """The place of a class or a response among several, and a title for it."""
    if fitted.likelihood.eta_shape:
        word, choices = "class", fitted.classes.tolist()
    elif fitted.schema.n_responses > 1:
        word, choices = "response", list(fitted.schema.response_names)
        output = choices[output] if output in range(len(choices)) else output
    else:
        return _only(output)
    if output is not None and output not in choices:
        raise InputError(f"output must be a {word}, one of {choices[:20]}, not {output!r}.")
    k = 0 if output is None else choices.index(output)
    return k, f"{word} {choices[k]}"


def _only(output: Any) -> tuple[int, str]:
    if output is not None:
        raise InputError("output picks one of several classes or responses, but there is only one to draw.")
    return 0, ""


def _column(values: Any, k: int, ndim: int = 1) -> np.ndarray:
    """Output ``k`` of ``values``, if they have an axis of outputs after their first ``ndim``."""
    return np.asarray(values)[..., k] if np.ndim(values) > ndim else np.asarray(values)


def _lam_axis(ax: Axes, lams: np.ndarray) -> None:
    # Only a linear axis has a place for 0, and on it the lasso's path is straight between its knots.
    ax.set(xscale="log" if lams.min() > 0 else "linear", xlabel="lam")
    ax.xaxis.set_inverted(True)


def _size_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("subset size")


def _short(name: str) -> str:
    """A long name loses its middle, since levels and interactions differ at the end."""
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _lines_of_text(ax: Axes) -> int:
    """How many labels fit beside ``ax``."""
    return max(1, int(ax.bbox.height * 72 / ax.figure.dpi / LINE_POINTS))


def _name_ends(ax: Axes, curves: list[Any]) -> None:
    """Name each curve in the right margin, as near to the height of its end as the other names allow."""
    bottom, top = ax.get_ylim()
    ends = np.array([(curve.get_ydata()[-1] - bottom) / (top - bottom) for curve in curves])
    order, gap = np.argsort(ends), 1 / _lines_of_text(ax)
    # Less the room that the names below it take, each height need only be in order.
    steps = gap * np.arange(len(ends))
    heights = np.clip(isotonic_regression(np.nan_to_num(ends[order]) - steps).x, gap / 2, 1 - gap * (len(ends) - 0.5))
    for j, height in zip(order, heights + steps, strict=True):
        colour, end = curves[j].get_color(), curves[j].get_xydata()[-1]
        leader = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "relpos": (0, 0.5), "shrinkB": 0}
        style = {"color": colour, "fontsize": LABEL_POINTS, "va": "center", "annotation_clip": False, **PLAIN}
        ax.annotate(curves[j].get_label(), end, (1.05, height), textcoords="axes fraction", arrowprops=leader, **style)
