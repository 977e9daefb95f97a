"""How the benchmarks keep time."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

# Short runs are noisy and long ones are dear, so every side repeats until it reaches one of these.
MOST_RUNS = 5
ENOUGH_SECONDS = 2.0


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def least(run: Callable[[], float]) -> float:
    """The least of the seconds that a few calls of ``run`` report."""
    seconds = [run()]
    while len(seconds) < MOST_RUNS and sum(seconds) < ENOUGH_SECONDS:
        seconds.append(run())
    return min(seconds)


def in_fresh_process(job: Callable[..., Result], *arguments: Any) -> Result:
    """``job(*arguments)``, with nothing compiled yet and no memory in use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(job, *arguments).result()
