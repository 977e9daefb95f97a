"""Stepwise selection of terms, for any likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import chdtrc, fdtrc

from jaxshrink import printing
from jaxshrink.errors import InputError, NoSolutionError
from jaxshrink.fitting.results import Fit, Path, linear_predictor
from jaxshrink.fitting.verbs import GAUSSIAN, estimate
from jaxshrink.inputs import checks
from jaxshrink.inputs.call import MAX_ITER, Call
from jaxshrink.inputs.schema import Term
from jaxshrink.objectives import Domain, Likelihood
from jaxshrink.pytrees import PyTree, static
from jaxshrink.selection.common import Report, delivered, forced_columns, listed, posed_visibly
from jaxshrink.selection.least_squares import Regression

MOST_FITS = 250_000
FORWARD_STEPS = 25  # that a search from the empty model is expected to take
TIE = 1e-7  # criteria this close are equal
EXACT = 1e-12  # a GLM's mean deviance below which only rounding tells one fit from another


class Step(NamedTuple):
    """One move, and the model that it led to."""

    action: str  # "start", "add" or "drop"
    term: str
    df: int  # the coefficients gained or lost
    deviance: float
    value: float  # the model's AIC or BIC, or the move's p-value


class Stepwise(Report, PyTree):
    """Where a stepwise search ended, and how it got there.

    Attributes:
        selected: (p,), a mask of the columns in the final model.
        fit: That model, with a coefficient of 0 for each other column, so that it predicts from the whole of ``X``.
        terms: The names of its terms.
        steps: The start and then each move, as a `Step`.
    """

    selected: Any
    fit: Fit
    terms: tuple[str, ...] = static()
    steps: tuple[Step, ...] = static()
    direction: str = static()
    criterion: str = static()

    def predict(self, X: Any, offset: Any = None, kind: str = "mean") -> Any:
        """The predictions of `fit`."""
        return self.fit.predict(X, offset, kind)

    def to_frame(self) -> Any:
        """A pandas frame of the steps."""
        return printing.frame(self._table())

    def _table(self) -> dict[str, Any]:
        headings = *Step._fields[:-1], "p_value" if self.criterion == "test" else self.criterion
        return {"step": range(len(self.steps))} | dict(zip(headings, zip(*self.steps, strict=True), strict=True))

    def _parts(self) -> list[str | printing.Columns]:
        table = self._table()
        for name in list(table)[-2:]:  # successive models may differ only in the fifth digit
            table[name] = ["" if np.isnan(x) else f"{x:.3g}" if name == "p_value" else f"{x:.6g}" for x in table[name]]
        heading = f"Stepwise: {type(self.fit.likelihood).__name__}, direction {self.direction}, by {self.criterion}"
        return [heading, table, f"Selected: {listed(self.terms, 100)}", *self.fit.schema.notes]


class Model(NamedTuple):
    """The maximum-likelihood fit on some of the terms."""

    terms: frozenset[Term]
    selected: np.ndarray  # (p,), their columns, less any that those before make redundant
    fit: Fit
    rank: int  # the number of free coefficients, with the intercept
    deviance: float  # no less than rounding can resolve
    misfit: float  # -2 times the log-likelihood
    dispersion: float  # Pearson's estimate, where the likelihood has one to estimate


@jax.jit
def _row_scores(likelihood: Likelihood, eta: jax.Array, y: jax.Array, dispersion: jax.Array) -> tuple[Any, Any]:
    """Each row's log-likelihood (n,), and its squared Pearson residual (n,) if there is a dispersion to estimate."""

    def of_row(eta: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not likelihood.estimates_dispersion:
            return likelihood.log_prob(eta, y), jnp.zeros_like(y)
        mean = likelihood.mean(eta)
        return likelihood.log_prob_at(eta, y, dispersion), (y - mean) ** 2 / likelihood.variance(mean)

    return jax.vmap(of_row)(eta, y)


class Models:
    """Fits on any of a call's terms, and the moves between them."""

    def __init__(self, call: Call, forced: list[int]) -> None:
        self.call, self.regression = call, Regression.of(call.problem)
        self.terms = call.schema.terms
        held = [term for term in self.terms if set(term.columns) & set(forced)]
        self.forced = frozenset(
            term for term in self.terms if any(term == t or term.variables < t.variables for t in held)
        )
        self.independent = len(self.regression.independent(range(call.schema.n_columns))) == call.schema.n_columns
        likelihood = call.problem.likelihood
        self.per_column = int(np.prod(likelihood.eta_shape)) - likelihood.shift_invariant

    def fitted(self, terms: frozenset[Term]) -> Model | None:
        """The model with these ``terms``, or None if it would leave no residual degrees of freedom."""
        problem, regression = self.call.problem, self.regression
        columns = sorted(column for term in terms for column in term.columns)
        selected = np.isin(range(problem.X.shape[1]), columns if self.independent else regression.independent(columns))
        count, n = int(selected.sum() + problem.intercept), regression.weight
        if count >= n and (problem.likelihood.estimates_dispersion or selected.sum() < len(columns)):
            return None
        if problem.likelihood.least_squares:
            estimates, least = regression.fit(selected[None]), regression.least_rss * regression.rss_unit
        else:
            # A column of zeros gets coefficient 0, so every model has the same shape and shares one compiled solver.
            masked = replace(self.call, problem=replace(problem, X=np.asarray(problem.X) * selected))
            estimates, least = estimate(masked, np.zeros(1, problem.X.dtype)), EXACT * n
        fit, present = Path.of(estimates, self.call)[0], problem.weights > 0
        deviance = max(float(fit.deviance), least) if problem.likelihood.estimates_dispersion else float(fit.deviance)
        eta = linear_predictor(np.asarray(problem.X), fit.coef[None], fit.intercept[None], problem.offset)[0]
        scores = _row_scores(problem.likelihood, eta, problem.y, np.float64(deviance / n))
        log_likelihood, pearson = (np.asarray(rows, float)[present] @ problem.weights[present] for rows in scores)
        dispersion = max(pearson, least) / (n - count)
        return Model(terms, selected, fit, count * self.per_column, deviance, -2 * log_likelihood, dispersion)

    def drops(self, model: Model) -> list[Model]:
        """The models with one term fewer, from the last term back. A term stays while an interaction holds it."""
        free = [term for term in reversed(self.terms) if term in model.terms - self.forced]
        free = [term for term in free if not any(term.variables < other.variables for other in model.terms)]
        return [smaller for term in free if (smaller := self.fitted(model.terms - {term}))]

    def additions(self, model: Model) -> list[Model]:
        """The models with one more term that is not redundant. An interaction waits for the terms that it holds."""
        absent = [term for term in self.terms if term not in model.terms]
        ready = [term for term in absent if not any(other.variables < term.variables for other in absent)]
        return [new for term in ready if (new := self.fitted(model.terms | {term})) and new.rank > model.rank]


class Judge(NamedTuple):
    """The rule that accepts a move."""

    criterion: str
    alpha: float
    n: float
    estimates_dispersion: bool

    def information(self, model: Model) -> float:
        """The AIC or BIC, as R's."""
        return model.misfit + (2 if self.criterion == "aic" else np.log(self.n)) * (
            model.rank + self.estimates_dispersion
        )

    def p_value(self, one: Model, other: Model) -> float:
        """Of two nested models: by F where the dispersion is estimated, and otherwise by likelihood ratio."""
        smaller, larger = sorted((one, other), key=lambda model: model.rank)
        if not (df := larger.rank - smaller.rank):
            return 1.0
        if not self.estimates_dispersion:
            return chdtrc(df, max(smaller.misfit - larger.misfit, 0))
        return fdtrc(df, self.n - larger.rank, max(smaller.deviance - larger.deviance, 0) / df / larger.dispersion)

    def value(self, before: Model, after: Model) -> float:
        return float(self.p_value(before, after) if self.criterion == "test" else self.information(after))

    def choose(self, model: Model, drops: list[Model], additions: list[Model]) -> Model | None:
        """The next model, or None to stop. Among ties it is the first."""
        if redundant := [smaller for smaller in drops if smaller.rank == model.rank]:
            return redundant[0]
        if self.criterion != "test":
            values = np.array([self.information(new) for new in [model, *drops, *additions]])
            return [None, *drops, *additions][int(np.argmax(values <= values.min() + TIE))]
        if weak := [smaller for smaller in drops if self.p_value(model, smaller) > self.alpha]:
            return max(weak, key=lambda smaller: self.p_value(model, smaller))
        strong = [larger for larger in additions if self.p_value(model, larger) < self.alpha]
        # Very small p-values underflow to 0, and then the better fit decides.
        return min(strong, key=lambda larger: (self.p_value(model, larger), larger.deviance), default=None)


def stepwise(
    X: Any,
    y: Any,
    likelihood: Likelihood = GAUSSIAN,
    direction: str = "both",
    criterion: str = "aic",
    *,
    alpha: float = 0.05,
    force: Any = None,
    max_steps: int | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    tol: float | None = None,
    max_iter: int = MAX_ITER,
) -> Stepwise:
    """Add or drop one term at a time, for as long as that improves the model. The other arguments are those of `fit`.

    All the columns of a categorical variable are one term, and a main effect is in whenever its interaction is.

    Args:
        direction: ``"forward"`` starts empty and adds, ``"backward"`` starts full and drops, and ``"both"`` starts
            full and may add a term back.
        criterion: ``"aic"`` or ``"bic"`` takes the move that lowers it most. ``"test"`` drops the least significant
            term if its p-value is above ``alpha``, and otherwise adds the most significant if its p-value is below.
        alpha: The level of the tests.
        force: Terms that are always in: by their names, or by any of their columns' names or indices.
        max_steps: The most moves.

    Example:
        >>> stepwise([[0, 1], [1, 1], [2, 0], [3, 1], [4, 1]], [0.1, 0.9, 2.0, 3.1, 3.9]).terms
        ('x0',)
    """
    checks.one_of("direction", direction, ("both", "forward", "backward"))
    checks.one_of("criterion", criterion, ("aic", "bic", "test"))
    most = np.inf if max_steps is None else checks.whole("max_steps", max_steps, 0)
    shared = {"weights": weights, "offset": offset, "intercept": intercept, "missing": missing}
    with posed_visibly("stepwise", X, y, likelihood, **shared, tol=tol, max_iter=max_iter, others=alpha) as call:
        alpha = checks.scalar("alpha", alpha, float, Domain("above 0 and below 1", lambda x: (x > 0) & (x < 1)))
        terms = len(call.schema.terms)
        if terms * min(most, terms, FORWARD_STEPS if direction == "forward" else terms) > MOST_FITS:
            raise InputError(
                f"stepwise fits a model for each of the {terms} terms at every step, which would take too long. "
                "Lower max_steps, or use subsets(method='forward') or the lasso."
            )
        models = Models(call, forced_columns(force, call.schema))
        judge = Judge(criterion, float(alpha), models.regression.weight, call.problem.likelihood.estimates_dispersion)
        model, steps = _walk(models, judge, direction, most)
        names = tuple(term.name for term in models.terms if term in model.terms)
        return delivered(Stepwise(model.selected, model.fit, names, tuple(steps), direction, criterion), call)


def _walk(models: Models, judge: Judge, direction: str, max_steps: float) -> tuple[Model, list[Step]]:
    model = _start(models, judge, direction)
    value = np.nan if judge.criterion == "test" else judge.value(model, model)
    steps, visited = [Step("start", "", 0, float(model.fit.deviance), value)], {model.terms}
    while len(steps) <= max_steps:
        try:
            drops = models.drops(model) if direction != "forward" else []
            additions = models.additions(model) if direction != "backward" else []
        except NoSolutionError as error:
            raise NoSolutionError(f"{error} Or stop before this step, with max_steps={len(steps) - 1}.") from None
        # Tests, unlike a criterion that only falls, could lead round in a circle.
        new = judge.choose(model, *([new for new in moves if new.terms not in visited] for moves in (drops, additions)))
        if new is None:
            break
        (term,) = new.terms ^ model.terms
        action, df = "add" if term in new.terms else "drop", abs(new.rank - model.rank)
        steps.append(Step(action, term.name, df, float(new.fit.deviance), judge.value(model, new)))
        visited.add(new.terms)
        model = new
    return model, steps


def _start(models: Models, judge: Judge, direction: str) -> Model:
    model = models.fitted(models.forced if direction == "forward" else frozenset(models.terms))
    if model is None:
        advice = "Force fewer terms" if direction == "forward" else "Use direction='forward'"
        raise InputError(
            f"The first model has too many columns of X for {judge.n:g} rows. {advice}, or if there are weights, "
            "which count rows, scale them up."
        )
    if judge.criterion != "test" and np.isnan(model.misfit):
        name = type(model.fit.likelihood).__name__
        raise InputError(f"{name} has no closed-form likelihood, and so no {judge.criterion}. Use criterion='test'.")
    return model
