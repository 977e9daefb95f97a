"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import pkgutil
import re

import jax
import matplotlib.pyplot as plt
import pytest
from conftest import ROOT

import jaxshrink

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        assert (page.parent / target).exists()
    before = dict(jax.config.values)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    assert dict(jax.config.values) == before


def test_docstring_examples():
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(jaxshrink.__path__, "jaxshrink.")]
    failed, attempted = map(sum, zip(*(doctest.testmod(m, extraglobs=vars(jaxshrink)) for m in modules), strict=True))
    assert attempted > 0
    assert failed == 0


def test_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in jaxshrink.__all__ if not re.search(rf"`{name}\b", reference)] == []
