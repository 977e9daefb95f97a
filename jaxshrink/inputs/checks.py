"""One small checker for each kind of argument. Shapes are always checked, and values whenever they can be seen."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshrink.arrays import is_traced
from jaxshrink.errors import InputError
from jaxshrink.objectives import REAL, Domain

Labels = Sequence[Any] | None

MISSING = "Drop or fill in missing values first; missing='drop' leaves their rows out of a fit."


def as_array(name: str, value: Any) -> Any:
    """``value`` as a NumPy array of any dtype, or as a JAX array if it is traced."""
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ma.is_masked(value):
        return value.astype(object).filled(np.nan)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} must be rectangular, but its rows differ in length.") from None
    # Among text, NumPy would turn a NaN into a label.
    return np.asarray(value, object) if array.dtype.kind == "U" and isinstance(value, list | tuple) else array


def numbers(name: str, value: Any, dtype: Any, rows: Labels = None, columns: Labels = None) -> Any:
    """``value`` as an array of ``dtype``. It may be the caller's own array, so it must not be written to."""
    array: Any = value if isinstance(value, jax.Array) else as_array(name, value)
    if array.dtype.kind in "cmM":
        raise InputError(f"{name} has dtype {array.dtype}. Convert it to real numbers first.")
    try:
        with np.errstate(over="ignore"):  # reported as an infinite value
            return array.astype(dtype, copy=False)
    except (TypeError, ValueError):
        unreadable = ~np.vectorize(is_number, otypes=[bool])(array)
        advice = f" {MISSING}" if array.ndim and is_missing(array[unreadable][:1]).all() else ""
        raise InputError(f"{name} must hold numbers, but {_first(array, unreadable, rows, columns)}.{advice}") from None


def require(name: str, array: Any, domain: Domain = REAL, rows: Labels = None, columns: Labels = None) -> Any:
    """``array``, once its visible values are known to lie in ``domain``."""
    if isinstance(array, jax.core.Tracer):
        return array
    with np.errstate(invalid="ignore"):
        inside = np.isfinite(array) if domain is REAL and isinstance(array, np.ndarray) else domain.contains(array)
    if not np.all(inside):
        array, outside = np.asarray(array), ~np.asarray(inside)
        advice = f" {MISSING}" if array.ndim and np.isnan(array[outside][0]) else ""
        raise InputError(f"{name} must be {domain.words}, but {_first(array, outside, rows, columns)}.{advice}")
    return array


def per_row(name: str, array: Any, n: int, matrix_allowed: bool = False) -> Any:
    """``array`` as (n,), or as (n, K) with K > 1 if that is allowed."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 0 or array.ndim > 1 + matrix_allowed or 0 in array.shape[1:]:
        raise InputError(f"{name} must have one value for each of the {n} rows, but has shape {array.shape}.")
    if len(array) != n:
        raise InputError(f"{name} has {len(array)} rows, but X has {n}.")
    return array


def one_or_each(name: str, array: Any, count: int, of: str) -> Any:
    """``array``, once it is known to be one number or ``count`` of them."""
    if array.shape not in ((), (count,)):
        raise InputError(
            f"{name} must be one number or one for each of the {count} {of}s, but has shape {array.shape}."
        )
    return array


def scalar(name: str, value: Any, dtype: Any, domain: Domain) -> Any:
    """``value`` as one number in ``domain``."""
    array = numbers(name, value, dtype)
    if array.ndim:
        raise InputError(f"{name} must be one number, but has shape {array.shape}.")
    return require(name, array, domain)


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def one_of(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def label(labels: Labels, index: int | np.integer) -> str:
    """A row or a column for a message."""
    return str(index) if labels is None else repr(np.asarray(labels, dtype=object)[index])


def suggestion(name: str, options: Collection[str]) -> str:
    """The end of a message about a ``name`` that is not among ``options``."""
    if close := get_close_matches(name, options, 1):
        return f" Did you mean {close[0]!r}?"
    return f" There are {', '.join(map(repr, list(options)[:12]))}{', ...' * (len(options) > 12)}."


def is_missing(array: np.ndarray) -> np.ndarray:
    """Where ``array``, of any dtype, holds NaN, None, or pandas' NA or NaT."""
    if array.dtype.kind != "O":
        return array != array
    return np.fromiter(map(_is_missing, array.flat), bool, array.size).reshape(array.shape)


def _is_missing(value: Any) -> bool:
    differs = value != value  # pandas' NA answers with itself
    return (
        value is None
        or differs is True
        or differs is np.True_
        or (differs is value and not isinstance(value, bool | np.bool_))
    )


def is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _first(array: np.ndarray, bad: np.ndarray, rows: Labels, columns: Labels) -> str:
    at = np.unravel_index(np.argmax(bad), bad.shape)
    value = array.item(*at)
    places = [
        f"{axis} {label(names, i)}" for axis, names, i in zip(("row", "column"), (rows, columns), at, strict=False)
    ]
    if columns is not None and array.ndim == 1:
        places = [f"entry {label(columns, at[0])}"]
    return f"is {value!r}" + (f" at {', '.join(places)}" if places else "")
