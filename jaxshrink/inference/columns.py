"""The textbook's changes of columns: standardising them, and orthogonalising them in turn."""

from typing import Any, NamedTuple

import numpy as np

from jaxshrink.arrays import fetched, is_traced, namespace
from jaxshrink.errors import InputError, NoSolutionError
from jaxshrink.fitting.columns import location_and_spread
from jaxshrink.inputs import checks, storage, tables
from jaxshrink.inputs.call import Backend


def standardize(X: Any, like: Any = None) -> Any:
    """The columns of ``X`` (n, p), centred and divided by their sd with divisor n - 1. A constant column becomes 0.

    Args:
        X: A data frame comes back as a data frame, and a vector as a vector.
        like: (n', p), the rows whose centres and sds to use in place of ``X``'s own, such as a training set.

    Example:
        >>> standardize([5, 8], like=[1, 2, 3])
        array([3., 6.])
    """
    backend = Backend.of(X, like)
    with backend.computing():
        basis = tables.read(X if like is None else like, backend.dtype)
        table = basis if like is None else tables.read_like(X, basis.schema, backend.dtype)
        if (n := len(basis.X)) < 2:
            raise InputError(f"An sd needs at least 2 rows, but {'X' if like is None else 'like'} has {n}.")
        centre, spread = location_and_spread(fetched(basis.X), np.full(n, 1 / n, backend.dtype), centred=True)
        scaled = (fetched(storage.gathered(table.X)) - centre) / (spread.sd * (n / (n - 1)) ** 0.5)
        scaled = backend.deliver(namespace(scaled).where(spread.constant, 0, scaled))
    if hasattr(X, "iloc") and X.ndim == 2 and not backend.returns_jax:
        return type(X)(scaled, index=X.index, columns=basis.schema.names or X.columns)
    return scaled[:, 0] if np.ndim(X) == 1 else scaled


class Orthogonalization(NamedTuple):
    """``[1, X] = Z @ gamma``, for m columns in all.

    Attributes:
        Z: (n, m). Column j is the residual of column j on those before it, so the columns are orthogonal.
        gamma: (m, m), upper triangular with a unit diagonal: the coefficients of those regressions.
    """

    Z: Any
    gamma: Any

    def regress(self, y: Any) -> Any:
        """The least-squares coefficients (m,) of ``y`` (n,). The last is that of ``y`` on the last column of Z."""
        backend = Backend.of(self.Z, y)
        with backend.computing():
            y = checks.require("y", checks.per_row("y", checks.numbers("y", y, backend.dtype), len(self.Z)))
            on_Z = y @ self.Z / (self.Z**2).sum(0)
            return backend.deliver(namespace(on_Z).linalg.solve(self.gamma, on_Z))


def orthogonalize(X: Any, *, intercept: bool = True) -> Orthogonalization:
    """Successive orthogonalisation (Gram-Schmidt) of a column of ones and then the columns of ``X`` (n, p).

    Example:
        >>> Z, gamma = orthogonalize([1, 2, 6])
        >>> Z[:, 1].round(6), gamma[0].round(6)
        (array([-2., -1.,  3.]), array([1., 3.]))
    """
    backend = Backend.of(X)
    with backend.computing():
        table = tables.read(X, backend.dtype)
        X, (n, p) = fetched(storage.gathered(table.X)), table.X.shape
        if n < p + intercept or n == 0:
            raise InputError(f"X has {n} rows, too few for {p + intercept} orthogonal columns. Drop some columns.")
        xp = namespace(X)
        centre = location_and_spread(X, np.full(n, 1 / n, backend.dtype), intercept)[0]
        # Householder's QR gives Gram-Schmidt's factors, and keeps Z orthogonal where Gram-Schmidt itself does not.
        Q, R = xp.linalg.qr(X - centre)
        lengths = xp.diagonal(R)
        lost = abs(lengths) <= 100 * xp.finfo(X.dtype).eps * xp.linalg.norm(X, axis=0)
        if not is_traced(lost) and lost.any():
            column = table.schema.describe([int(lost.argmax())])
            raise NoSolutionError(f"Nothing is left of {column} of X: it depends linearly on those before it. Drop it.")
        lengths = lengths * xp.where(lost.any(), np.nan, 1).astype(X.dtype)
        Z, gamma = Q * lengths, R / lengths[:, None]
        if intercept:
            Z = xp.pad(Z, ((0, 0), (1, 0)), constant_values=1)
            gamma = xp.vstack([xp.pad(centre, (1, 0), constant_values=1), xp.pad(gamma, ((0, 0), (1, 0)))])
        return backend.deliver(Orthogonalization(Z, gamma))
