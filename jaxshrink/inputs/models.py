"""Checking the settings of a likelihood or a prior, from what its fields declare."""

from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxshrink.errors import InputError
from jaxshrink.inputs import checks, names
from jaxshrink.inputs.schema import Schema
from jaxshrink.objectives import GroupLaplacePrior, Likelihood, Prior

Model = TypeVar("Model", Likelihood, Prior)


def declared(model: Any) -> dict[str, Any]:
    """The declarations of the model's settings that are not None, by name."""
    own = () if model is None else fields(model)
    return {f.name: f.metadata for f in own if "domain" in f.metadata and getattr(model, f.name) is not None}


def read(name: str, model: Any, kind: type[Model], schema: Schema, dtype: Any) -> Model:
    """``model`` with each setting checked and made an array of ``dtype``."""
    if not isinstance(model, kind):
        example = "Binomial()" if kind is Likelihood else "LaplacePrior()"
        swapped = " Pass a prior as prior=." if isinstance(model, Prior) else ""
        raise InputError(f"{name} must be a {kind.__name__} object, such as js.{example}, not {model!r}.{swapped}")
    if isinstance(model, GroupLaplacePrior):
        model = replace(model, groups=names.group_labels(model.groups, schema))
    groups = getattr(model, "group_index", None)
    if groups is not None and len(groups) != schema.n_columns:
        raise InputError(f"groups has {len(groups)} labels, but X has {schema.n_columns} columns.")

    settings, defaults = {}, {f.name: None if f.default is MISSING else f.default for f in fields(model)}
    for field, declaration in declared(model).items():
        domain, per, value = declaration["domain"], declaration["per"], getattr(model, field)
        if per is None:
            settings[field] = checks.scalar(field, value, dtype, domain)
        elif per == "pair":
            value = checks.numbers(field, names.by_pair(field, value, schema), dtype)
            settings[field] = _covariance(field, value, model, schema.n_columns)
        elif per == "group" and groups is not None:
            value = names.by_group(field, value, getattr(model, "groups", groups), defaults[field], dtype)
            value = checks.one_or_each(field, checks.numbers(field, value, dtype), groups.max() + 1, per)
            settings[field] = checks.require(field, value, domain, columns=range(value.size))
        else:
            value = per_column(field, value, schema, dtype, defaults[field])
            settings[field] = checks.require(field, value, domain, None, _places(schema))
    return jax.tree.map(lambda leaf: _cast(leaf, dtype), replace(model, **settings))


def per_column(name: str, value: Any, schema: Schema, dtype: Any, default: float | None = None) -> Any:
    """One number, or one for each column: in order, or by name with ``default`` for the rest."""
    value = names.by_column(name, value, schema, default, dtype)
    return checks.one_or_each(name, checks.numbers(name, value, dtype), schema.n_columns, "column")


def limits(lower: Any, upper: Any, schema: Schema, dtype: Any) -> tuple[Any, Any]:
    """Box limits as two (p,) arrays, or two Nones."""
    if lower is None and upper is None:
        return None, None
    zeros = np.zeros(schema.n_columns, dtype)
    lower = per_column("lower", -np.inf if lower is None else lower, schema, dtype, -np.inf) + zeros
    upper = per_column("upper", np.inf if upper is None else upper, schema, dtype, np.inf) + zeros
    empty = ~((lower <= upper) & (lower < np.inf) & (upper > -np.inf))
    if not isinstance(empty, jax.core.Tracer) and empty.any():
        j = int(np.argmax(empty))
        raise InputError(f"lower ({lower[j]}) and upper ({upper[j]}) leave no value for {schema.describe([j])}.")
    return lower, upper


def _places(schema: Schema) -> checks.Labels:
    return schema.names or range(schema.n_columns)


def _cast(leaf: Any, dtype: Any) -> Any:
    """Floats take the call's dtype. A user's other fields, such as indices, stay as they are."""
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    if array.dtype.kind not in "biufV":
        raise InputError(f"The setting {leaf!r} is not a number. Declare it with field(metadata={{'static': True}}).")
    return array.astype(dtype, copy=False) if array.dtype.kind in "fV" else leaf


def _covariance(name: str, cov: Any, prior: Any, p: int) -> Any:
    if cov.shape != (p, p):
        raise InputError(f"{name} must be {p} by {p} to match the columns of X, but has shape {cov.shape}.")
    if prior.scale is not None or (
        names.is_named(prior.factor)
        or (not isinstance(prior.factor, jax.core.Tracer) and np.any(np.not_equal(prior.factor, 1)))
    ):
        raise InputError(f"{name} takes the place of scale and factor. Pass one or the other.")
    if isinstance(cov, jax.core.Tracer):
        return cov
    cov, eps = np.asarray(checks.require(name, cov)), np.finfo(cov.dtype).eps
    if np.all(np.diag(cov) > 0):
        sd = np.sqrt(np.diag(cov))
        correlation = cov / sd / sd[:, None]
        if np.abs(correlation - correlation.T).max(initial=0) > np.sqrt(eps):
            raise InputError(f"{name} must be symmetric.")
        if np.linalg.eigvalsh(correlation).min(initial=1) > 4 * p * eps:
            return cov
    raise InputError(f"{name} must be positive definite, but is singular or indefinite. Add to its diagonal.")
