"""Helpers for code that serves visible and traced arrays alike.

XLA takes tens of milliseconds to compile each operation, which is far longer than the bookkeeping around a solver takes
to run. So that bookkeeping is written once against `namespace`, and runs in NumPy whenever its values can be seen.
"""

import math
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather


def is_traced(*values: Any) -> bool:
    """Whether any leaf of ``values`` is a tracer, whose value cannot be seen."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def namespace(*values: Any) -> Any:
    """``jax.numpy`` if any leaf of ``values`` is a JAX array, and otherwise NumPy."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def fetched(values: Any) -> Any:
    """A pytree with its visible arrays as NumPy, which may be read-only."""

    def fetch(array: Any) -> Any:
        if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
            return array
        is_here = array.is_fully_addressable or array.is_fully_replicated
        return np.asarray(array) if is_here else process_allgather(array, tiled=True)

    return jax.tree.map(fetch, values)


def local(array: Any) -> Any:
    """A large array as NumPy if that copies nothing, and otherwise left on its devices."""
    if isinstance(array, jax.Array) and not is_traced(array) and [d.platform for d in array.devices()] == ["cpu"]:
        return np.asarray(array)
    return array


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """``np.empty`` on a multiple of 64 bytes. JAX adopts such memory, and copies any other."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: len(memory) - 64].view(dtype).reshape(shape)


def constant(values: Any) -> Any:
    """``stop_gradient`` that leaves NumPy arrays as they are."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, values)


def first(values: Any) -> Any:
    """The first entry of each leaf."""
    return jax.tree.map(lambda x: x[0], values)


def stacked(values: list[Any], axis: int = 0) -> Any:
    """Like pytrees as one, with a new axis."""
    if len(values) == 1:  # with no copy
        return jax.tree.map(lambda part: namespace(part).expand_dims(part, axis), values[0])
    return jax.tree.map(lambda *parts: namespace(parts).stack(parts, axis), *values)


def unstacked(values: Any) -> list[Any]:
    """Undo `stacked`."""
    return [jax.tree.map(itemgetter(k), values) for k in range(len(jax.tree.leaves(values)[0]))]


def widened(values: Any, used: Any, axis: int = -1) -> Any:
    """``values`` with zeros put in along ``axis`` wherever the mask ``used`` is false. None stands for all true."""
    if used is None or len(used) == values.shape[axis]:
        return values
    if namespace(values, used) is jnp:
        return jnp.take(jnp.insert(values, 0, 0, axis=axis), jnp.cumsum(used) * used, axis=axis)
    wide = np.zeros((*values.shape[:axis], len(used), *values.shape[axis:][1:]), values.dtype)
    wide.swapaxes(axis, -1)[..., used] = values.swapaxes(axis, -1)
    return wide


def selected(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """``where`` on each leaf of two like pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
