"""The one place that decides how many similar fits are run: side by side, in turn, or on several cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def is_traced(*values: Any) -> bool:
    """Whether any leaf of ``values`` is a tracer, whose value cannot be seen."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def each(function: Callable[..., Any], lanes: Any, *shared: Any, side_by_side: bool) -> Any:
    """``function(lane, *shared)`` for each lane on the leading axis of the pytree ``lanes``, with the results stacked.

    ``vmap`` runs every lane for as long as the slowest, which an accelerator can afford and a CPU cannot. A CPU takes
    them in turn, and outside a transformation on all its cores at once.
    """
    count = len(jax.tree.leaves(lanes)[0])
    if side_by_side or count == 1 or is_traced(lanes, shared):
        return _together(function, side_by_side, lanes, shared)
    x64 = jax.enable_x64.value

    def run(index: int) -> Any:
        with jax.enable_x64(x64), jax.default_matmul_precision("highest"):  # threads do not inherit these
            return jax.block_until_ready(_alone(function, lanes, index, shared))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return _stacked(list(pool.map(run, range(count))))


@partial(jax.jit, static_argnums=(0, 1))
def _together(function: Callable[..., Any], side_by_side: bool, lanes: Any, shared: tuple[Any, ...]) -> Any:
    if len(jax.tree.leaves(lanes)[0]) == 1:
        return _stacked([_alone(function, lanes, 0, shared)])
    if side_by_side:
        return jax.vmap(lambda lane: function(lane, *shared))(lanes)
    return lax.map(lambda lane: function(lane, *shared), lanes)


@partial(jax.jit, static_argnums=0)
def _alone(function: Callable[..., Any], lanes: Any, index: int, shared: tuple[Any, ...]) -> Any:
    return function(jax.tree.map(lambda part: part[index], lanes), *shared)


@jax.jit
def _stacked(results: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
