"""A verb's arguments as one checked problem, and the precision and place in which it is solved."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxshrink.arrays import fetched, is_traced, local
from jaxshrink.errors import InputError
from jaxshrink.inputs import checks, models, responses, storage, tables
from jaxshrink.inputs.problem import SMALL, Problem
from jaxshrink.inputs.rows import Rows
from jaxshrink.inputs.schema import Schema
from jaxshrink.objectives import NON_NEGATIVE, Domain, Likelihood, Prior
from jaxshrink.pytrees import PyTree, static
from jaxshrink.solvers.batching import serial_blas
from jaxshrink.solvers.certificate import Settings

Result = TypeVar("Result")

MAX_ITER = 200


class Backend(NamedTuple):
    """The way in: concrete data, JAX arrays or tracers."""

    dtype: Any
    traced: bool = False
    returns_jax: bool = False
    device: Any = None  # of the caller's arrays, if they are on one

    @classmethod
    def of(cls, *arguments: Any) -> "Backend":
        """float64 and NumPy, unless an argument holds a JAX array."""
        leaves = jax.tree.leaves(arguments, is_leaf=_is_plain_list)
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        if not arrays:
            return cls(np.dtype(np.float64))
        floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        dtype = jnp.promote_types(jnp.result_type(float, *floats), np.float32)
        if is_traced(arrays):
            return cls(dtype, traced=True, returns_jax=True)
        devices = max(arrays, key=lambda array: array.size).devices()
        return cls(dtype, returns_jax=True, device=next(iter(devices)) if len(devices) == 1 else None)

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.device is None else self.device.platform

    @contextmanager
    def computing(self) -> Iterator[None]:
        """JAX's settings for the span of one call."""
        with ExitStack() as stack:
            if self.platform != "cpu":  # a CPU never cuts corners, and asking slows its products several times
                stack.enter_context(jax.default_matmul_precision("highest"))
            if not self.traced:
                stack.enter_context(np.errstate(all="ignore"))  # as in JAX, and results are certified anyway
                stack.enter_context(jax.core.eval_context())  # values stay visible inside a caller's jit
                stack.enter_context(jax.set_mesh(None))
            if self.device is not None:
                stack.enter_context(jax.default_device(self.device))
            if not self.returns_jax:
                stack.enter_context(jax.enable_x64(True))
            yield

    def deliver(self, result: Result) -> Result:
        """``result`` with the kind of arrays that came in. Concrete scalars are NumPy scalars."""

        def delivered(leaf: Any) -> Any:
            if scipy.sparse.issparse(leaf):  # the data that a result keeps
                return leaf
            if self.returns_jax:
                return jnp.asarray(leaf)
            return (np.array(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf))[()]

        return jax.tree.map(delivered, result)


def _is_plain_list(value: Any) -> bool:
    """Long lists of data are not worth searching for JAX arrays."""
    while isinstance(value, list) and value and isinstance(value[0], list):
        value = value[0]
    return isinstance(value, list) and len(value) > 100 and not isinstance(value[0], jax.Array)


class Call(PyTree):
    """All that a verb needs to know of its arguments."""

    problem: Problem
    settings: Settings
    labels: Any  # the classes (K,), where they are traced and so cannot be in the schema
    schema: Schema = static()
    backend: Backend = static()
    # Not a field, so that the copies of a call that results keep do not hold on to the caller's frame.
    rows: ClassVar[Rows]

    def per_row(self, name: str, values: Any) -> Any:
        """A verb's own argument with a value for each row, or the name of such a column, for the rows kept (n,)."""
        return checks.per_row(name, checks.as_array(name, self.rows.read(name, values)), len(self.problem.weights))

    def lams(self, lams: Any) -> Any:
        """A checked grid (L,), or None for the default."""
        if self.problem.prior is None:
            raise InputError("A grid of lams needs a prior to weigh. Pass one, such as prior=js.LaplacePrior().")
        if lams is None:
            return None
        lams = checks.numbers("lams", lams, self.backend.dtype)
        if lams.ndim != 1 or not len(lams):
            raise InputError(f"lams must be a list of at least one number, but has shape {lams.shape}.")
        return checks.require("lams", _own(lams), NON_NEGATIVE, columns=range(len(lams)))


@contextmanager
def posed(
    X: Any,
    y: Any,
    likelihood: Likelihood,
    prior: Prior | None,
    *,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    lower: Any = None,
    upper: Any = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    max_active: int | None = None,
    batching: str = "auto",
    missing: str = "raise",
    others: Any = (),
    as_stored: bool = False,
) -> Iterator[Call]:
    """Check the arguments that verbs share, and compute in the way that they, and the verb's ``others``, select.

    With ``as_stored``, a visible ``X`` stays sparse or sharded, and a memory-mapped one is left for `streaming`.
    """
    backend = Backend.of(X, y, likelihood, prior, weights, offset, lower, upper, others)
    dtype = backend.dtype
    drop = checks.one_of("missing", missing, ("raise", "drop")) == "drop"
    with backend.computing():
        if not isinstance(intercept, bool | np.bool_):
            raise InputError(f"intercept must be True or False, not {intercept!r}.")
        mapped = as_stored and isinstance(X, np.memmap) and X.ndim == 2 and not (drop or backend.returns_jax)
        y, weights, offset = (fetched(own) if storage.is_sharded(own) else own for own in (y, weights, offset))
        data = tables.read_data(X, y, weights, offset, dtype, bool(intercept), drop, mapped)
        X, y, weights, offset, schema, kept = data
        if not (storage.is_sharded(X) if backend.traced else as_stored):
            X = storage.gathered(X)
        n, rows = X.shape[0], kept.labels
        weights = _weights(weights, n, dtype, rows)
        likelihood = models.read("likelihood", likelihood, Likelihood, schema, dtype)
        y, likelihood, classes = responses.read(y, likelihood, weights, dtype, rows, schema.responses)
        labels = classes if is_traced(classes) else None
        classes = None if classes is None or labels is not None else tuple(classes.tolist())
        schema = replace(schema, classes=classes, has_offset=offset is not None, n_responses=y.size // n)
        if y.ndim == 1 or len(schema.response_names) != schema.n_responses:
            schema = replace(schema, responses=None)
        offset = read_offset(offset, n, y.shape[1:] or likelihood.eta_shape, dtype, rows)
        prior = None if prior is None else jax.tree.map(_own, models.read("prior", prior, Prior, schema, dtype))
        lower, upper = models.limits(lower, upper, schema, dtype)
        if lower is not None and getattr(prior, "group_index", None) is not None:
            raise InputError("lower and upper cannot be combined with a group prior. Use LaplacePrior, or drop them.")
        vectors = fetched((y, weights, offset, jax.tree.map(_own, likelihood), prior, lower, upper))
        problem = Problem(local(X), *vectors, intercept=schema.has_intercept)  # type: ignore[misc]
        call = Call(problem, _settings(backend, tol, max_iter, max_active, batching), labels, schema, backend)
        object.__setattr__(call, "rows", kept)
        with serial_blas(not backend.traced and n * X.shape[1] <= SMALL):
            yield call


def read_offset(offset: Any, n: int, outputs: tuple[int, ...], dtype: Any, rows: checks.Labels) -> Any:
    """An offset (n,), or (n, K) if the linear predictor has ``outputs`` (K,)."""
    if offset is None:
        return np.zeros(n, dtype)
    offset = checks.per_row("offset", checks.numbers("offset", offset, dtype, rows), n, matrix_allowed=bool(outputs))
    if offset.shape[1:] not in ((), outputs):
        raise InputError(f"offset has {offset.shape[1]} columns, but the linear predictor has {outputs[0]}.")
    return checks.require("offset", offset, rows=rows)


def _weights(weights: Any, n: int, dtype: Any, rows: checks.Labels) -> Any:
    if weights is None:
        return np.ones(n, dtype)
    weights = checks.per_row("weights", checks.numbers("weights", weights, dtype, rows), n)
    if not is_traced(weights) and not np.any(checks.require("weights", fetched(weights), NON_NEGATIVE, rows)):
        raise InputError("weights are all 0, which leaves no rows to fit.")
    return weights


def _settings(backend: Backend, tol: Any, max_iter: Any, max_active: Any, batching: Any) -> Settings:
    tol = (1e-6 if backend.dtype == np.float64 else 1e-4) if tol is None else tol
    tol = checks.scalar("tol", tol, backend.dtype, Domain("above 0 and below 1", lambda x: (x > 0) & (x < 1)))
    max_iter = max_iter if is_traced(max_iter) else np.int32(min(checks.whole("max_iter", max_iter, 1), 2**31 - 1))
    max_active = None if max_active is None else checks.whole("max_active", max_active, 1)
    if checks.one_of("batching", batching, ("auto", "vmap", "sequential")) == "auto":
        batching = "sequential" if backend.platform == "cpu" else "vmap"
    return Settings(tol, max_iter, max_active, side_by_side=batching == "vmap")


def _own(value: Any) -> Any:
    """A copy of an array that a result will keep, so that the caller's later edits cannot reach it."""
    return value.copy() if isinstance(value, np.ndarray) else fetched(value)
