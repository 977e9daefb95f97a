"""A checked problem: numbers and objectives, with no names."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

from jaxshrink.inputs.models import declared
from jaxshrink.inputs.storage import is_scattered
from jaxshrink.objectives import NON_NEGATIVE, Likelihood, Prior, ScaledPrior
from jaxshrink.pytrees import PyTree, static

SMALL = 2**19  # entries of X up to which compiling takes far longer than padding wastes


class Arranged(NamedTuple):
    """Some rows of a matrix, with rows and columns of zeros added, before the one copy that standardises them."""

    values: Any
    rows: np.ndarray
    shape: tuple[int, int]


class Problem(PyTree):
    """Everything that determines a fit, except ``lam``."""

    X: Any  # (n, p); for the verbs that ask, it may be held in one of the ways in `storage`
    y: Any  # (n,), or (n, R) for R responses
    weights: Any  # (n,)
    offset: Any  # (n,), or (n, K) with one for each class or response
    likelihood: Likelihood
    prior: Prior | None = None
    lower: Any = None  # (p,), as is upper; both or neither are None
    upper: Any = None
    intercept: bool = static(default=True)

    @property
    def n_responses(self) -> int:
        return 1 if self.y.ndim == 1 else self.y.shape[1]

    def of_responses(self, which: slice | np.ndarray) -> Self:
        """The problem for some of several responses."""
        if self.y.ndim == 1:
            return self
        return replace(self, y=self.y[:, which], offset=self.offset[:, which] if self.offset.ndim == 2 else self.offset)

    def padded(self, order: np.ndarray | None = None) -> Self:
        """The same problem with its rows in ``order``, grown to a shape that other small problems share.

        The new rows have weight 0 and the new columns are 0, so compiled code is reused and no answer changes.
        """
        if is_scattered(self.X):
            return self
        n, p = self.X.shape
        order = np.arange(n) if order is None else order
        is_small = n * p * math.prod(self.likelihood.eta_shape) <= SMALL
        rows, columns = (round_up(n, 128), round_up(p + 1, 16) - 1) if is_small else (n, p)
        prior = _widened(self.prior, columns - p)
        if prior is None and self.prior is not None:
            prior, columns = self.prior, p
        index = np.pad(order, (0, rows - n), mode="edge")
        weights = np.pad(np.asarray(self.weights)[order], (0, rows - n))
        lower, upper = (
            None if limit is None else np.pad(limit, (0, columns - p)) for limit in (self.lower, self.upper)
        )
        X, y, offset = Arranged(self.X, order, (rows, columns)), self.y[index], self.offset[index]
        return replace(self, X=X, y=y, weights=weights, offset=offset, prior=prior, lower=lower, upper=upper)

    def sanitized(self) -> tuple[Self, jax.Array]:
        """The problem with harmless numbers in place of bad ones, and whether there were none.

        This stands in for the door's checks where values cannot be seen.
        """
        sound = []

        def cleaned(values: Any, good: Any, harmless: Any) -> jax.Array:
            sound.append(jnp.all(good))
            return jnp.where(good, values, harmless)

        def cleaned_model(model: Any) -> Any:
            changes = {}
            for name, declaration in declared(model).items():
                value, contains = getattr(model, name), declaration["domain"].contains
                if declaration["per"] == "pair":
                    definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(value))).all()
                    symmetric = jnp.allclose(value, value.T, 1e-3, 1e-6 * value.max())
                    changes[name] = cleaned(value, definite & symmetric, jnp.eye(len(value), dtype=value.dtype))
                else:
                    changes[name] = cleaned(value, contains(value), 1.0 if contains(1.0) else 1.5)
            return model and replace(model, **changes)

        weights = cleaned(self.weights, NON_NEGATIVE.contains(self.weights) & (self.weights.max() > 0), 1)
        supported = self.likelihood.support.contains(self.y)
        if self.likelihood.eta_shape and self.likelihood.classifies:
            supported &= self.y < self.likelihood.eta_shape[0]
        sound.append(jnp.all(jnp.isfinite(self.y).T & (supported.T | (weights == 0))))
        X, offset = (cleaned(values, jnp.isfinite(values), 0) for values in (self.X, self.offset))
        lower, upper = self.lower, self.upper
        if lower is not None:
            lower, upper = cleaned(lower, lower <= upper, -jnp.inf), cleaned(upper, lower <= upper, jnp.inf)
        models = cleaned_model(self.likelihood), cleaned_model(self.prior)
        clean = type(self)(X, jnp.where(supported, self.y, 1), weights, offset, *models, lower, upper, self.intercept)
        return clean, jnp.stack(sound).all()


def round_up(size: int, least: int) -> int:
    """The shared size for ``size``: ``least`` times a power of 2, with finer steps from 4 times on."""
    power = max(least, 1 << (size - 1).bit_length())
    step = power if power <= 4 * least else power // 8
    return max(1, -(-size // step)) * step


def _widened(prior: Prior | None, extra: int) -> Prior | None:
    """The prior on ``extra`` more columns, or None if its fields do not say how."""
    if not isinstance(prior, ScaledPrior) or prior.group_index is not None:
        return None
    vectors = {name: getattr(prior, name) for name in declared(prior) if np.ndim(getattr(prior, name))}
    if len(vectors) != sum(np.ndim(leaf) > 0 for leaf in jax.tree.leaves(prior)) or 0 in map(len, vectors.values()):
        return None

    def widen(value: np.ndarray) -> np.ndarray:
        return (
            np.pad(value, (0, extra), "edge")
            if value.ndim == 1
            else block_diag(value, np.eye(extra, dtype=value.dtype))
        )

    return replace(prior, **{name: widen(np.asarray(value)) for name, value in vectors.items()})
