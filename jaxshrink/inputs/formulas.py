"""Encoding a frame by a formula, through formulaic. It is slow to import, so import this only for a formula."""

import ast
import pickle
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import groupby, product
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
import scipy.sparse
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Token
from formulaic.transforms import C
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.stateful_transforms import stateful_eval

from jaxshrink.errors import InputError
from jaxshrink.inputs import blocks, checks, frames
from jaxshrink.inputs.blocks import Block
from jaxshrink.inputs.frames import Columns, Frame
from jaxshrink.inputs.schema import Encoding, Schema, Term


def _categorical(values: Any, *args: Any, **options: Any) -> Any:
    """formulaic's ``C``. Numbers reach a formula as floats, so as not to wrap around, but levels are whole."""
    values = pd.Series(values)
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        if (values.abs() >= 2**53).any():
            raise ValueError("these codes are too long to tell apart as numbers, so convert them to text")
        values = values.astype(np.int64)
    return C(values, *args, **options)


def _onehot(values: Any) -> Any:
    """An indicator for every level, with no baseline."""
    return _categorical(values, spans_intercept=False)


FUNCTIONS = {"C": _categorical, "onehot": _onehot, "sqrt": np.sqrt}
SCOPE = (
    "A formula sees the frame's columns, np and formulaic's transforms, but none of your variables. Put an unusual "
    "name in `backticks`, and pass an offset as offset=."
)


class Formula(NamedTuple):
    """A parsed formula."""

    responses: tuple[Factor, ...]
    terms: Any  # a formulaic.SimpleFormula
    intercept: bool
    inputs: tuple[str, ...]  # the columns that the terms use
    outputs: tuple[str, ...]  # the columns that the responses use
    declared: frozenset[str]  # the columns that it calls categorical
    implicit: frozenset[str]  # the inputs that only its dot brings in


def parse(text: str, columns: Collection[str], reserved: Collection[str], intercept: bool) -> Formula:
    """The formula ``text`` on a frame with these ``columns``. Its dot leaves out the responses and the ``reserved``."""

    def sides(dot: Iterable[str]) -> tuple[Any, Any]:
        parsed: Any = formulaic.Formula(text, _context={"__formulaic_variables_available__": list(dot)})
        both = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
        if not all(isinstance(side, formulaic.SimpleFormula) for side in both) or not both[0]:
            raise InputError(f"The formula must have the form 'y ~ a + b', with no |, but is {text!r}.")
        return both

    try:
        named = [token.token for token in tokenize(text) if token.kind is Token.Kind.NAME]
        left, written = sides(())
    except (FormulaicError, SyntaxError) as error:
        plain = re.sub(r"\x1b\[[\d;]*m|[⧛⧚]", "", str(error))
        raise InputError(f"The formula {text!r} cannot be read. {plain}") from None
    if unknown := [name for name in named if name not in columns]:
        hint = checks.suggestion(unknown[0], columns)
        raise InputError(f"The formula names the column {unknown[0]!r}, which the frame lacks.{hint} {SCOPE}")
    if any(len(term.factors) > 1 or not term.degree for term in left):
        raise InputError(f"The left of the formula {text!r} must be a response, or several joined by +.")
    outputs = _used(_factors(left), columns)
    dot = [name for name in columns if name not in outputs and name not in reserved]
    right = sides(dot)[1]
    if "1" in named or ("1" in dot and len(right) > len(written)):
        raise InputError("A formula would take the column '1' for the intercept. Rename it.")

    intercept = intercept and any(not term.degree for term in right)
    terms = formulaic.SimpleFormula([term for term in right if term.degree or intercept])
    inputs = _used(_factors(terms), columns)
    for name in (name for name in inputs if name.isidentifier() and name in text):
        if re.search(rf"(?<![\w.]){name}\(", " ".join(f.expr for f in _factors(terms) if f.expr not in columns)):
            raise InputError(f"The column {name!r} hides the formula's function {name}(). Rename the column.")
    declared = _used([factor for factor in _factors(terms) if re.search(r"\b(C|onehot)\(", factor.expr)], columns)
    implicit = frozenset(inputs) - set(_used(_factors(written), columns))
    return Formula(tuple(_factors(left)), terms, intercept, inputs, outputs, frozenset(declared), implicit)


def _factors(terms: Any) -> list[Factor]:
    return [factor for term in terms for factor in term.factors]


def _used(factors: Iterable[Factor], columns: Collection[str]) -> tuple[str, ...]:
    """The columns that ``factors`` read. formulaic's own answer misses those inside ``center`` and its like."""
    names, spellings = [], dict[str, str]()
    for factor in factors:
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            names.append(factor.expr)
        elif factor.eval_method is Factor.EvalMethod.PYTHON:
            aliases: dict[str, str] = {}
            nodes = list(ast.walk(ast.parse(sanitize_variable_names(factor.expr, {}, aliases))))
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            called = [call.func for call in calls]
            for name in (node.id for node in nodes if isinstance(node, ast.Name) and node not in called):
                names.append(column := aliases.get(name, name))
                if spellings.setdefault(name, column) != column:  # their transforms would share one state
                    raise InputError(f"A formula cannot tell {column!r} from {spellings[name]!r}. Rename one.")
            quoted = (call.args[0] for call in calls if ast.unparse(call.func) == "Q" and call.args)
            names += [str(node.value) for node in quoted if isinstance(node, ast.Constant)]
    return tuple(name for name in dict.fromkeys(names) if name in columns)


def response(formula: Formula, frame: Frame, columns: Columns, kept: Any) -> np.ndarray:
    """``y`` (n, R), from the ``columns`` of the responses. A bare column keeps its own labels."""
    source = _source(columns)
    with _evaluating(f"The response {' + '.join(map(str, formula.responses))} cannot be computed"):
        values = [
            frame.column(factor.expr)[slice(None) if kept is None else kept]
            if factor.eval_method is Factor.EvalMethod.LOOKUP
            else np.asarray(stateful_eval(factor.expr, source.layered_context, None, {}, None))
            for factor in formula.responses
        ]
        return np.column_stack(values)


def learn(formula: Formula, columns: Columns, rows: checks.Labels) -> tuple[Block, Schema, list[np.ndarray]]:
    """The design (n, p), sparse if large and mostly zeros; its layout; and each categorical's codes (n,)."""
    spec = formulaic.ModelSpec(formula.terms, na_action="ignore", output="sparse")
    X, spec, categories = _materialized(spec, columns, rows)
    names: list[str] = []
    terms, unrepeatable = [], None
    for term, _, own in spec.structure:
        if term.degree and own:
            variables = [factor.expr for factor in term.factors if factor.eval_method is not Factor.EvalMethod.LITERAL]
            places = tuple(range(len(names), len(names) + len(own)))
            terms.append(Term(":".join(factor.expr for factor in term.factors), places, frozenset(variables)))
            names += own
            if not _is_repeatable(term, spec, columns, X, slice(places[0], places[-1] + 1)):
                unrepeatable = terms[-1].name
    encoding = Encoding(columns.names, columns.levels, tuple(terms), pickle.dumps(spec), unrepeatable)
    return X, Schema(len(names), tuple(names), encoding=encoding), categories


def encode(columns: Columns, encoding: Encoding, rows: checks.Labels) -> Block:
    """The design (n, p) of new rows, with the training levels, centres and knots."""
    if encoding.unrepeatable:
        raise InputError(
            f"The term {encoding.unrepeatable} depends on all the rows at once, so new rows would be encoded "
            "differently. Fit with center() or scale(), which remember the training rows, or with a column of its own."
        )
    assert encoding.spec is not None
    return _materialized(pickle.loads(encoding.spec), columns, rows)[0]


class _Column(NamedTuple):
    block: Block
    place: int


class _Materializer(PandasMaterializer):
    """Keeps numbers dense and categoricals sparse, and multiplies whole blocks.

    formulaic's own sparse output passes over all the rows for each column of an interaction.
    """

    @PandasMaterializer.override
    def _encode_numerical(self, values: Any, metadata: Any, encoder_state: Any, spec: Any, drop_rows: Any) -> Any:
        return np.broadcast_to(np.asarray(values).astype(float, casting="same_kind", copy=False), self.nrows)

    @PandasMaterializer.override
    def _get_columns_for_term(self, factors: list[dict[str, Any]], spec: Any, scale: float = 1) -> dict[str, _Column]:
        if not all(factors):  # one has a single level, and so no contrasts
            return {}
        stacked = (
            scipy.sparse.hstack(own) if scipy.sparse.issparse(own[0]) else np.column_stack(own)
            for own in (list(factor.values()) for factor in factors)
        )
        block = scale * reduce(blocks.interaction, stacked)
        names = (":".join(reversed(parts)) for parts in product(*reversed(factors)))
        return {name: _Column(block, place) for place, name in enumerate(names)}

    @PandasMaterializer.override
    def _combine_columns(self, cols: Any, spec: Any, drop_rows: Any) -> Block:
        columns = (column for _, column in cols if isinstance(column, _Column))  # all but the intercept
        runs = (list(run) for _, run in groupby(columns, lambda column: id(column.block)))
        return blocks.joined([run[0].block[:, [column.place for column in run]] for run in runs], self.nrows)


def _source(columns: Columns) -> _Materializer:
    data = {
        name: values if levels is None else pd.Categorical.from_codes(values.astype(int), pd.Index(list(levels)))
        for name, values, levels in zip(columns.names, columns.values.T, columns.levels, strict=True)
    }
    return _Materializer(pd.DataFrame(data, index=range(len(columns.values))), context=FUNCTIONS)


@contextmanager
def _evaluating(failure: str) -> Iterator[None]:
    """A formula is the caller's code, so whatever goes wrong in it is bad input."""
    with warnings.catch_warnings():
        # An unseen level makes formulaic and pandas warn. It is refused afterwards, with its row.
        warnings.simplefilter("ignore", DataMismatchWarning)
        warnings.filterwarnings("ignore", "Constructing a Categorical")
        try:
            yield
        except Exception as error:
            is_unknown = any(isinstance(cause, NameError | KeyError) for cause in (error, error.__cause__))
            raise InputError(f"{failure}. {error}" + f" {SCOPE}" * is_unknown) from error


def _materialized(spec: Any, columns: Columns, rows: checks.Labels) -> tuple[Block, Any, list[np.ndarray]]:
    """The design without the intercept, ``spec`` with what it has learnt, and the categorical factors' codes."""
    source = _source(columns)
    with _evaluating("The formula cannot be applied to the frame"):
        matrix: Any = source.get_model_matrix(spec)
        X, spec = matrix.__wrapped__, matrix.model_spec
    categories = []
    for factor, contrasts in spec.factor_contrasts.items():
        values, levels = pd.Series(source.factor_cache[factor.expr].values.__wrapped__), tuple(contrasts.levels)
        categories.append(pd.Index(levels, dtype=object).get_indexer(values.astype(object)))
        if (unseen := categories[-1] < 0).any():
            row = int(unseen.argmax())
            raise frames.unseen_level(factor.expr, values.tolist()[row], checks.label(rows, row), levels)
        if hidden := [level for level in levels if str(level).startswith("__")]:
            raise InputError(f"A formula would skip the level {hidden[0]!r} of {factor.expr} for its __. Rename it.")
    return X, spec, categories


def _is_repeatable(term: Any, spec: Any, columns: Columns, X: Block, places: slice) -> bool:
    """Whether the term's extreme rows have the same values alone as in company, as ``x - x.mean()`` has not."""
    code = [factor.expr for factor in term.factors if factor.eval_method is Factor.EvalMethod.PYTHON]
    if all(re.fullmatch(r"(C|onehot)\(\w+\)", expr) for expr in code):  # a trial is slow with many levels
        return True
    own = pickle.loads(pickle.dumps(spec)).subset([term])
    values = X[:, places]
    first, largest = blocks.dense(values[:, :1]), blocks.dense(abs(values).max(axis=0))
    for row in {first.argmin(), first.argmax()}:
        try:
            alone = blocks.dense(_materialized(own, columns._replace(values=columns.values[[row]]), None)[0])
        except InputError:
            return False
        together = blocks.dense(values[[row]])
        if alone.shape != together.shape or np.any(~(abs(alone - together) <= 1e-10 * largest)):
            return False
    return True
