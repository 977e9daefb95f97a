"""An installed copy, with only its own dependencies, cross-validates a lasso."""

from importlib.resources import files

import numpy as np

import jaxshrink as js

assert "site-packages" in js.__file__
assert files(js).joinpath("py.typed").is_file()

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 5))
result = js.cross_validate(X, 2 * X[:, 0] + 0.1 * rng.normal(size=100), prior=js.LaplacePrior())
np.testing.assert_allclose(result.best.coef, [2, 0, 0, 0, 0], atol=0.05)
print(result)
