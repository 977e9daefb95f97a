"""The base class that makes models and results into pytrees."""

from dataclasses import dataclass, field, fields
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that shapes the computation and is not traced. Its value must be hashable."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class PyTree:
    """Every subclass is a frozen dataclass of its annotated fields, and a pytree with those as children."""

    def __init_subclass__(cls) -> None:
        own_repr = cls.__repr__ is not object.__repr__ and not hasattr(cls.__repr__, "__wrapped__")
        _register(dataclass(frozen=True, eq=False, repr=not own_repr)(cls))


def _register(cls: Any) -> None:
    """As ``register_dataclass``, under which classes with like fields compare equal and may share compiled code."""
    statics = [own.name for own in fields(cls) if own.init and own.metadata.get("static")]
    children = [own.name for own in fields(cls) if own.init and own.name not in statics]
    keys = [jax.tree_util.GetAttrKey(name) for name in children]

    def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(tree, name) for name in children], (cls, *(getattr(tree, name) for name in statics))

    def with_keys(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values, fixed = flatten(tree)
        return list(zip(keys, values, strict=True)), fixed

    def unflatten(fixed: Any, values: Any) -> Any:
        return cls(**dict(zip(statics + children, (*fixed[1:], *values), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
