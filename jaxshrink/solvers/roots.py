"""The implicit function theorem, as a primitive that does nothing but carry its derivative.

``lax.custom_root`` carries it in a ``custom_jvp``, which JAX 0.10 discards when it transposes a ``scan``. Second
derivatives are then wrong, with no error. A primitive's rule cannot be discarded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[[Array], Array]
# The root's tangent, from the root, the values that it depends on, and their tangents (None for 0).
Rule = Callable[[Array, Sequence[Array], Sequence[Array | None]], Array]


def as_root(root: Array, condition: Function, solve_linear: Callable[[Function, Array], Array]) -> Array:
    """``root``, at which ``condition`` is 0, with derivatives of every order in all that ``condition`` closes over.

    ``solve_linear(jacobian, target)`` inverts the linear function ``jacobian``.
    """
    residual = jax.make_jaxpr(condition)(root)
    inverse = jax.make_jaxpr(lambda x, target: solve_linear(jax.linearize(condition, x)[1], target))(root, root)
    programs, count = (residual.jaxpr, inverse.jaxpr), len(residual.consts)

    def rule(x: Array, values: Sequence[Array], tangents: Sequence[Array | None]) -> Array:
        moving = {place: tangent for place, tangent in enumerate(tangents[:count]) if tangent is not None}

        def moved(changed: dict[int, Array]) -> Array:
            return jax.core.eval_jaxpr(programs[0], [changed.get(i, values[i]) for i in range(count)], x)[0]

        push = jax.jvp(moved, ({place: values[place] for place in moving},), (moving,))[1]
        return -jax.core.eval_jaxpr(programs[1], values[count:], x, push)[0]

    return _root.bind(root, *residual.consts, *inverse.consts, rule=rule)


def _identity(root: Any, *values: Any, rule: Rule) -> Any:
    return root


def _differentiated(primals: Sequence[Array], tangents: Sequence[Any], rule: Rule) -> tuple[Array, Array]:
    root = _root.bind(*primals, rule=rule)
    return root, rule(root, primals[1:], [None if isinstance(t, ad.Zero) else t for t in tangents[1:]])


def _batched(arguments: Sequence[Array], axes: Sequence[int | None], rule: Rule) -> tuple[Array, int]:
    roots = jax.vmap(lambda root, *_: root, tuple(axes))(*arguments)

    def batched_rule(x: Array, values: Sequence[Array], tangents: Sequence[Array | None]) -> Array:
        return jax.vmap(rule, (0, list(axes[1:]), list(axes[1:])))(x, list(values), list(tangents))

    return _root.bind(roots, *arguments[1:], rule=batched_rule), 0


_root = Primitive("root")
_root.def_impl(_identity)
_root.def_abstract_eval(_identity)
mlir.register_lowering(_root, lambda _, root, *values, rule: [root])
ad.primitive_jvps[_root] = _differentiated
batching.primitive_batchers[_root] = _batched
