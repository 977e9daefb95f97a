"""Optional packages."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(package: str, extra: str) -> Iterator[None]:
    """Around the import of an optional ``package``: if it is absent, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'Run: pip install {package} (or, in a clone of jaxshrink: pip install ".[{extra}]")'
        raise ModuleNotFoundError(f"This part of jaxshrink needs {package}. {advice}", name=error.name) from error
