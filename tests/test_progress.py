"""Progress bars, and Ctrl-C."""

import gc
import io
import os
import signal
import sys
import threading

import jax
import numpy as np
import pytest
from simulated import regression

import jaxshrink as js
from jaxshrink import progress
from jaxshrink.solvers import batching


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "delay", "shows"),
    [(Terminal, 0, True), (Notebook, 0, True), (Terminal, 1e9, False), (io.StringIO, 0, False)],
)
def test_a_bar_needs_a_viewer_and_a_long_call(rng, monkeypatch, stream, delay, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DELAY", delay)
    js.cross_validate(*regression(rng), prior=js.LaplacePrior())
    assert ("/11" in sys.stderr.getvalue()) if shows else sys.stderr.getvalue() == ""


@pytest.fixture
def interruptible():
    """Python discards an interrupt that lands in a callback of the garbage collector, and a collection can be long."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    yield
    gc.enable()
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_does_not_wait_for_the_fits_in_flight_and_drops_the_rest(monkeypatch, interruptible):
    release, started, finished = threading.Event(), [], []

    def slow_fit(function, side_by_side, lanes, shared):
        started.append(lanes)
        if lanes[0] == 0:
            release.wait(0.3)  # for the rest to be queued
            os.kill(os.getpid(), signal.SIGINT)
        release.wait(60)
        release.set()
        finished.append(lanes)
        return jax.numpy.zeros(len(lanes))

    monkeypatch.setattr(batching, "_together", slow_fit)
    with pytest.raises(KeyboardInterrupt):
        batching.each(None, np.arange(1000), np.zeros(batching.SMALL), side_by_side=False)
    assert list(batching.on_threads(abs, [-1, -2])) == [1, 2]
    assert finished == []
    release.set()
    assert len(started) <= batching.THREADS


def test_work_on_threads_can_itself_hand_out_work():
    def total(count):
        return sum(batching.on_threads(abs, range(count)))

    counts = range(4 * batching.THREADS)
    assert list(batching.on_threads(total, counts)) == [count * (count - 1) // 2 for count in counts]
