"""Run by test_sharding.py as `python sharded_checks.py [PORT RANK]`: alone, or as one of two processes."""

import re
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxshrink as js
from jaxshrink.inputs import storage

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4 if len(sys.argv) == 1 else 2)
if len(sys.argv) > 1:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", num_processes=2, process_id=int(sys.argv[2]))

N, P, LAMS = 440, 7, np.array([30.0, 3.0])
rng = np.random.default_rng(0)
X, weights = rng.normal(size=(N, P)) + 5, rng.integers(0, 3, N) * 1.0
y = X[:, 0] - X[:, 1] + rng.normal(size=N)
classes = 1.0 * (y > 0)


def sharded(values, mesh):
    """Each process hands over its own rows alone."""
    own = np.split(values, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("rows")), own)


def curve(X, y, weights, likelihood):
    result = js.cross_validate(X, y, likelihood, js.LaplacePrior(), lams=LAMS, weights=weights, folds=np.arange(N) % 2)
    return result.mean, result.path.coef


def least_squares(X, y, weights):
    return js.fit(X, y, weights=weights).coef


def assert_only_sums_pass(text):
    """No collective in a compiled program carries more than a few (P, P) matrices."""
    collectives = re.findall(r"= (.*?) (?:all-\w+|collective-permute)(?:-start)?\(", text)
    assert collectives
    for shapes in collectives:
        for shape in re.findall(r"\[([\d,]+)\]", shapes):
            assert np.prod(list(map(int, shape.split(",")))) <= (P + 1) ** 2, shapes


explicit, auto = jax.make_mesh((4,), ("rows",)), Mesh(np.array(jax.devices()), ("rows",))
root = np.sqrt(weights)
expected = np.linalg.lstsq(np.column_stack([np.ones(N), X]) * root[:, None], y * root)[0][1:]
in_memory = curve(X, classes, weights, js.Binomial())

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(storage, "gathered", None)
    data = [sharded(values, explicit) for values in (X, y, weights)]
    np.testing.assert_allclose(least_squares(*data), expected, rtol=1e-10)
    found = curve(data[0], sharded(classes, explicit), data[2], js.Binomial())
    for ours, theirs in zip(found, in_memory, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)

with jax.set_mesh(explicit):
    np.testing.assert_allclose(least_squares(*data), expected, rtol=1e-10)
    np.testing.assert_allclose(jax.jit(least_squares)(*data), expected, rtol=1e-10)

with pytest.raises(js.InputError, match="nan at row 400, column 2"):
    js.fit(sharded(np.where((np.arange(N)[:, None] == 400) & (np.arange(P) == 2), np.nan, X), auto), y)
with pytest.raises(js.NoSolutionError, match="columns 0, 6 of"):
    js.fit(sharded(X[:, [0, 1, 2, 3, 4, 5, 0]], auto), y)

for mesh in (auto, explicit):
    data = [sharded(values, mesh) for values in (X, y, weights)]
    compiled = jax.jit(least_squares).lower(*data).compile()
    assert_only_sums_pass(compiled.as_text())
    np.testing.assert_allclose(compiled(*data), expected, rtol=1e-10)

if jax.process_count() == 1:
    data = [sharded(values, auto) for values in (X, classes, weights)]
    compiled = jax.jit(lambda *data: curve(*data, js.Binomial())).lower(*data).compile()
    assert_only_sums_pass(compiled.as_text())
    for ours, theirs in zip(compiled(*data), in_memory, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
print("held")
