"""Awkward inputs with known answers."""

import zlib

import numpy as np
import pytest
from conftest import shared_module

hard_cases = shared_module("hard_cases")


@pytest.mark.parametrize("case", hard_cases.CASES, ids=lambda case: case.__name__)
def test_hard_case(case):
    for seed in range(1 if case.__name__.startswith(("nist", "exhaustive")) else 3):
        case(np.random.default_rng([seed, zlib.crc32(case.__name__.encode())]))
