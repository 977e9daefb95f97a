"""Rows sharded over devices. Devices are fixed when JAX starts, so the checks run in processes of their own."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("processes", [1, 2])
def test_sharded_rows_give_the_same_answers_and_are_not_gathered(processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, Path(__file__).with_name("sharded_checks.py")]
    ranks = [[]] if processes == 1 else [[port, str(rank)] for rank in range(processes)]
    workers = [subprocess.Popen([*command, *rank], stdout=subprocess.PIPE, text=True) for rank in ranks]
    try:
        assert all("held" in worker.communicate(timeout=400)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
