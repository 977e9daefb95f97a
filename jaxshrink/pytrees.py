"""The base class that makes models and results into pytrees."""

from dataclasses import dataclass, field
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
        jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False, repr=not own_repr)(cls))
