"""Fits and paths, as users meet them."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxshrink import printing
from jaxshrink.arrays import is_traced
from jaxshrink.errors import InputError
from jaxshrink.fitting import display
from jaxshrink.fitting.engine import Estimates
from jaxshrink.inputs import checks, tables
from jaxshrink.inputs.call import Backend, Call, read_offset
from jaxshrink.inputs.rows import Rows
from jaxshrink.inputs.schema import Schema
from jaxshrink.inputs.storage import gathered
from jaxshrink.objectives import Likelihood, Prior, ScaledPrior
from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.designs import product

PER_FIT = "coef", "intercept", "status", "kkt", "df", "deviance"


class Fitted(PyTree):
    """What a `Fit` and a `Path` share."""

    coef: Any
    intercept: Any
    status: Any
    kkt: Any
    df: Any
    deviance: Any
    likelihood: Likelihood
    prior: Prior | None
    labels: Any  # the classes, where they were traced
    schema: Schema = static()

    @property
    def names(self) -> tuple[str, ...]:
        """The columns' names."""
        return self.schema.column_names

    @property
    def classes(self) -> Any:
        """The class labels in sorted order, or None."""
        return self.labels if self.schema.classes is None else np.array(self.schema.classes)

    @property
    def title(self) -> str:
        prior = "no prior" if self.prior is None else type(self.prior).__name__
        return f"{type(self.likelihood).__name__} with {prior}"

    def _predict(self, X: Any, offset: Any, kind: str, coef: Any, intercept: Any) -> Any:
        """Predictions (L, n, [K]) from ``coef`` (L, p, [K])."""
        checks.one_of("kind", kind, ("mean", "link", "class"))
        if offset is None and self.schema.has_offset:
            raise InputError("The fit had an offset, so predict needs one too. Pass offset=, with zeros for none.")
        if kind == "class" and not self.likelihood.classifies:
            raise InputError(f"{type(self.likelihood).__name__} has no classes. Use kind='mean'.")
        backend = Backend.of(X, offset, coef)
        with backend.computing():
            offset = Rows.of_new(X).read("offset", offset)
            X, _, rows = tables.read_like(X, self.schema, backend.dtype)
            offset = read_offset(offset, X.shape[0], coef.shape[2:], backend.dtype, rows)
            if backend.returns_jax:
                X = gathered(X) if scipy.sparse.issparse(X) else X
                coef, intercept = jnp.asarray(coef, backend.dtype), jnp.asarray(intercept, backend.dtype)
            eta = linear_predictor(X, coef, intercept, offset)
            if kind == "link":
                return backend.deliver(eta)
            mean = backend.deliver(mean_response(self.likelihood, eta))
            if kind == "mean":
                return mean
            place = mean.argmax(-1) if self.likelihood.eta_shape else (mean > 0.5).astype(int)
            if not backend.returns_jax or self.classes.dtype.kind not in "biuf":
                return self.classes[place]
            return jnp.asarray(self.classes)[place]


def linear_predictor(X: Any, coef: Any, intercept: Any, offset: Any) -> Any:
    """``eta`` (L, n, [K]) for ``coef`` (L, p, [K]), ``intercept`` (L, [K]) and ``offset`` (n, [K])."""
    if coef.ndim == 2:
        return product(coef, X.T) + intercept[:, None] + offset
    products = np.stack([X @ own for own in coef]) if scipy.sparse.issparse(X) else X @ coef
    return products + intercept[:, None] + (offset if offset.ndim == 2 else offset[:, None])


def mean_response(likelihood: Likelihood, eta: Any) -> Any:
    """The inverse link of ``eta``, which has any leading axes."""
    return eta if likelihood.least_squares else _mean_response(likelihood, eta)


@jax.jit
def _mean_response(likelihood: Likelihood, eta: jax.Array) -> jax.Array:
    return jax.vmap(likelihood.mean)(eta.reshape(-1, *likelihood.eta_shape)).reshape(eta.shape)


class Fit(Fitted):
    """One fitted model. With K Gaussian responses, the scalar fields have an entry for each.

    Attributes:
        coef: (p,) or (p, K), in the units of ``X``.
        intercept: () or (K,).
        lam: The weight of the prior.
        prior: The prior, with its scale filled in.
        status: A `Status`, which is 0 for a fit that met its tolerance.
        kkt: The largest relative violation of the optimality conditions.
        df: The effective number of coefficients, without the intercept.
        deviance: As R's: for `Gaussian`, the weighted residual sum of squares.
    """

    lam: Any

    def predict(self, X: Any, offset: Any = None, kind: str = "mean") -> Any:
        """The ``"mean"`` response, the ``"link"`` (linear predictor) or the ``"class"`` of each row: (n,) or (n, K).

        A frame's columns are matched by name and encoded as in training, and ``offset`` may name one of them.
        """
        return self._predict(X, offset, kind, self.coef[None], self.intercept[None])[0]

    def to_frame(self) -> Any:
        """The intercept and the coefficients as a pandas frame, with a column for each class or response."""
        return display.fit_frame(self)

    def __repr__(self) -> str:
        return printing.text(*display.fit_parts(self))

    def _repr_html_(self) -> str:
        return printing.html(*display.fit_parts(self))


class Path(Fitted):
    """Fits along ``lams`` (L,). It has the fields of `Fit` with a leading axis, and ``path[i]`` is a `Fit`."""

    lams: Any

    @classmethod
    def of(cls, estimates: Estimates, call: Call) -> "Path":
        """The engine's ``estimates``, laid out for users."""
        problem, prior = call.problem, call.problem.prior
        if isinstance(prior, ScaledPrior):
            prior = prior.scaled(estimates.sd)
        values = (responses_last(getattr(estimates, name), problem, name == "coef") for name in PER_FIT)
        return cls(*values, problem.likelihood, prior, call.labels, call.schema, estimates.lams)  # type: ignore[call-arg]

    def predict(self, X: Any, offset: Any = None, kind: str = "mean") -> Any:
        """As `Fit.predict`, with a leading axis for the lams."""
        return self._predict(X, offset, kind, self.coef, self.intercept)

    @property
    def fraction(self) -> Any:
        """The lasso's shrinkage fraction s (L,): ``sum(abs(u))``, over its value at the smallest lam.

        That value is least squares' if the path ends at ``lam=0``, as `lars` does.
        """
        mean, scale = getattr(self.prior, "mean", 0), getattr(self.prior, "scale", None)
        sizes = abs((self.coef.swapaxes(1, -1) - mean) / (1 if scale is None else scale)).sum(-1)
        sizes = sizes.sum(1) if self.likelihood.eta_shape else sizes
        full = sizes[self.lams.argmin()]
        return sizes / (full + (full == 0))

    def __len__(self) -> int:
        return len(self.lams)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """The `Fit` at an index, or the `Path` at a slice or at several."""
        if isinstance(index, int | np.integer) and not -len(self) <= index < len(self):
            raise IndexError(f"The path has {len(self)} fits, so {index} is out of range.")
        *values, lams = (
            (jnp.asarray(field) if is_traced(index) else field)[index]
            for field in (getattr(self, name) for name in (*PER_FIT, "lams"))
        )
        kind: Any = Path if isinstance(index, slice) or np.ndim(index) else Fit
        return kind(*values, self.likelihood, self.prior, self.labels, self.schema, lams)

    def to_frame(self) -> Any:
        """A pandas frame with a column for each parameter and a row for each lam, or each lam and class or response."""
        return display.path_frame(self)

    def __repr__(self) -> str:
        return printing.text(*display.path_parts(self))

    def _repr_html_(self) -> str:
        return printing.html(*display.path_parts(self))


def responses_last(values: Any, problem: Any, has_columns: bool) -> Any:
    """The engine's (R, [F,] L, [K,] [p]) as ([F,] L, [p,] [K or R])."""
    if problem.y.ndim == 2:
        return values.transpose(*range(1, values.ndim), 0)
    return values[0].mT if has_columns and problem.likelihood.eta_shape else values[0]
