"""R's answers on public data."""

import pytest
from conftest import shared_module

conformance = shared_module("conformance")


@pytest.mark.parametrize("case", conformance.cases(), ids=str)
def test_agrees_with_r(case):
    assert conformance.check(case) == []
