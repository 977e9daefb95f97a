"""The ways to hold a large ``X`` other than as one array in memory: sparse, memory-mapped, or sharded by rows."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh

from jaxshrink.arrays import fetched, is_traced
from jaxshrink.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

BLOCK = 2**22  # entries that are worked on as one dense array, however they are stored
MOST_GATHERED = 2**28  # entries of an X that is sparse, or spread over processes, that may be made into one array: 2 GB


def is_sharded(X: Any) -> bool:
    return isinstance(X, jax.Array) and not is_traced(X) and len(X.sharding.device_set) > 1


def is_scattered(X: Any) -> bool:
    """Whether ``X`` is sparse or sharded, so that its rows can be neither reordered nor copied as an array's."""
    return scipy.sparse.issparse(X) or is_sharded(X)


def can_gather(X: Any) -> bool:
    is_here = not is_scattered(X) or (is_sharded(X) and X.is_fully_addressable)
    return is_here or np.prod(X.shape, dtype=float) <= MOST_GATHERED


def gathered(X: Any) -> Any:
    """``X`` as one dense array."""
    if not can_gather(X):
        raise InputError(
            f"X is {'sharded' if is_sharded(X) else 'sparse'} with shape {X.shape}, and this call needs it as one "
            f"dense array, which may have {MOST_GATHERED} entries. Use fit, path or cross_validate, outside any "
            "transformation, or pass fewer columns."
        )
    return X.toarray() if scipy.sparse.issparse(X) else fetched(X) if is_sharded(X) else X


def auto_sharded(X: jax.Array) -> jax.Array:
    """The same shards on a mesh that leaves the layout of results to XLA, which ``jax.make_mesh`` does not."""
    if not isinstance(X.sharding, NamedSharding):
        return X
    sharding = NamedSharding(Mesh(X.sharding.mesh.devices, X.sharding.mesh.axis_names), X.sharding.spec)
    return jax.make_array_from_single_device_arrays(X.shape, sharding, [part.data for part in X.addressable_shards])


def on_any_mesh(verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same for a traced ``X``, whose mesh is part of its type and so must change for the whole of a ``verb``."""

    @wraps(verb)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        X = args[0] if args else kwargs.get("X")
        if not isinstance(X, jax.core.Tracer) or not (mesh := jax.typeof(X).sharding.mesh).explicit_axes:
            return verb(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))

        def of_tracers(tracers: dict[int, jax.Array]) -> Result:
            args, kwargs = jax.tree.unflatten(tree, [tracers.get(place, leaf) for place, leaf in enumerate(leaves)])
            return verb(*args, **kwargs)

        with use_abstract_mesh(mesh):
            tracers = {place: leaf for place, leaf in enumerate(leaves) if is_traced(leaf)}
            return auto_axes(of_tracers, out_sharding=PartitionSpec())(tracers)

    return wrapped
