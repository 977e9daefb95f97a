"""The one place that decides how many similar fits are run: side by side, in turn, or on several cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from threadpoolctl import ThreadpoolController

from jaxshrink import progress
from jaxshrink.arrays import fetched, first, is_traced, stacked, unstacked

SMALL = 2**15  # entries in a lane's arguments
TINY = 2**13  # the same, under which a loop takes longer to launch its operations than to run them
ABREAST = 256  # such loops that stay in cache together
CORES = os.cpu_count() or 1
THREADS = CORES + 1  # the spare one fills the core of a thread that waits for Python, or that has run out of items

_limiting = Lock()
_idle_pools: dict[int, ThreadPoolExecutor] = {}  # by process; new threads take milliseconds to spread over the cores


@contextmanager
def serial_blas(wanted: bool = True) -> Iterator[None]:
    """Keep BLAS to one thread. Its idle threads spin for a tenth of a second, on the cores that the lanes need."""
    with ExitStack() as stack:
        if wanted and _limiting.acquire(blocking=False):  # of overlapping calls, only one may save and restore
            stack.callback(_limiting.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def each(function: Callable[..., Any], lanes: Any, *shared: Any, side_by_side: bool) -> Any:
    """``function(lane, *shared)``, compiled, for each lane on the leading axis of ``lanes``; the results are stacked.

    ``vmap`` runs every lane for as long as the slowest, which an accelerator can afford and a CPU cannot. A CPU takes
    them in turn, and outside a transformation on all its cores at once.
    """
    count = len(jax.tree.leaves(lanes)[0])
    if is_traced(lanes, shared) or (side_by_side and count > 1):
        return fetched(_together(function, side_by_side and count > 1, lanes, shared))
    # A small lane takes as long to launch as to run, so each core gets its share of those in one call.
    lanes = fetched(lanes)
    is_small = sum(np.size(leaf) for leaf in jax.tree.leaves((first(lanes), shared))) < SMALL
    step = -(-count // CORES) if is_small else 1

    def run(start: int) -> list[Any]:
        overlap = max(start + step - count, 0)  # so that all shares have one shape
        share = jax.tree.map(lambda part: part[start - overlap :][:step], lanes)
        return unstacked(fetched(_together(function, False, share, shared)))[overlap:]

    results = chain.from_iterable(on_threads(run, range(0, count, step)))
    return stacked(list(progress.shown(results, "fits", count)))


def on_threads(function: Callable[[Any], Any], items: Sequence[Any], worthwhile: bool = True) -> Iterator[Any]:
    """``map(function, items)``: on all cores if ``worthwhile``, under the caller's settings of JAX and NumPy."""
    if not worthwhile:
        yield from map(function, items)
        return
    x64, device, precision = jax.enable_x64.value, jax.default_device.value, jax.default_matmul_precision.value
    errors: Any = np.geterr()

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device), jax.default_matmul_precision(precision):
            return np.errstate(**errors)(function)(item)

    pool = _idle_pools.pop(os.getpid(), None) or ThreadPoolExecutor(THREADS)
    try:
        with serial_blas(len(items) > 1):
            yield from pool.map(run, items)
    except BaseException:  # Compiled code cannot be interrupted, so Ctrl-C does not wait for it.
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    _idle_pools[os.getpid()] = pool


def in_turn(function: Callable[[Any], Any], items: Any) -> Any:
    """``lax.map``, but for a single item with no loop, which is slow to differentiate and to compile."""
    return stacked([function(first(items))]) if len(jax.tree.leaves(items)[0]) == 1 else lax.map(function, items)


def piecemeal(loop: Callable[[], Any], side_by_side: bool) -> Any:
    """``loop()``, whose batch under a caller's ``vmap`` is also taken in turn, unless several devices may share it."""
    if side_by_side or jax.device_count() > 1:
        return loop()
    # Only arguments can be batched, and not closures. Outside a jit, JAX 0.10 cannot replay some of its own functions.
    program, shapes = jax.make_jaxpr(jax.jit(loop), return_shape=True)()
    batchable = _in_groups if sum(map(np.size, program.consts)) < TINY else sequential_vmap
    results = batchable(partial(jax.core.eval_jaxpr, program.jaxpr))(program.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _in_groups(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """As ``sequential_vmap``, but up to `ABREAST` at a time. The groups have one size, and so are compiled once."""
    grouped = custom_vmap(function)

    @grouped.def_vmap
    def _(count: int, mapped: list[list[bool]], values: list[Any]) -> tuple[list[Any], list[bool]]:
        groups = 1 + count // ABREAST
        index = np.resize(np.arange(count), (groups, -(-count // groups)))
        batched = jax.vmap(function, ([0 if is_mapped else None for is_mapped in mapped[0]],))

        def of_group(some: Any) -> list[Any]:
            return batched([own[some] if is_mapped else own for own, is_mapped in zip(values, mapped[0], strict=True)])

        results = [own.reshape(index.size, *own.shape[2:])[:count] for own in in_turn(of_group, index)]
        return results, [True] * len(results)

    return grouped


@partial(jax.jit, static_argnums=(0, 1))
def _together(function: Callable[..., Any], side_by_side: bool, lanes: Any, shared: tuple[Any, ...]) -> Any:
    if side_by_side:
        return jax.vmap(lambda lane: function(lane, *shared))(lanes)
    return in_turn(lambda lane: function(lane, *shared), lanes)
