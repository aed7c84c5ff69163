"""The query language: comparisons and boolean logic over columns, spelled as in Python. It cannot run code.

passed and completion_tokens < 200
0 < reward <= 1 or finish_reason in ["length", "error"]
"Paris" in completion and components["format"] > 0 and error is None
"""

import ast
import functools
import operator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from storage.errors import InputError, nearest

MAX_LENGTH = 10_000
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_WORDS = {"true": True, "false": False, "null": None}
_ROW = "__row"


class Query:
    """A checked query over `schema`. A comparison with a null matches nothing, as in SQL."""

    def __init__(self, text: str, schema: pa.Schema) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"a query may have {MAX_LENGTH:,} characters, and this one has {len(text):,}")
        self.text, self._schema = text, schema
        self.columns: list[str] = []
        try:
            self._expression = self._build(ast.parse(f"({text.strip()}\n)", mode="eval").body)
            # Arrow checks types only when it meets a row.
            self.rows(pa.table({field.name: pa.nulls(1, field.type) for field in schema}))
        except InputError:
            raise
        except (SyntaxError, RecursionError, MemoryError):
            raise self._refuse("it does not parse; write it as in Python, with ==, and, or, not") from None
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise self._refuse(f"it must compare like with like and give true or false ({error})") from None
        if not self.columns:
            raise self._refuse("it names no column")

    def rows(self, table: pa.Table) -> np.ndarray:
        """The numbers of the rows of `table` that match."""
        numbered = table.append_column(_ROW, pa.array(np.arange(len(table))))
        return np.sort(numbered.filter(self._expression)[_ROW].to_numpy())

    def _refuse(self, cause: str) -> InputError:
        return InputError(f"query {self.text!r}: {cause}")

    def _build(self, node: ast.expr) -> pc.Expression:
        match node:
            case ast.BoolOp(op, values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return functools.reduce(join, map(self._build, values))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self._build(operand)
            case ast.Compare(left, ops, rights):
                return functools.reduce(operator.and_, map(self._compare, [left, *rights], ops, rights))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._build(left) * 1.0, self._build(right))
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(op=ast.Invert()):
                raise self._refuse("write and, or, not in place of &, |, ~")
            case ast.Name(name) if name not in _WORDS:
                if name not in self._schema.names:
                    raise self._refuse(f"there is no column {name}; {nearest(name, self._schema.names)}")
                self.columns += [name] if name not in self.columns else []
                return pc.field(name)
            case ast.Subscript(ast.Name() as column, ast.Constant(str(key))) | ast.Attribute(ast.Name() as column, key):
                return pc.map_lookup(self._build(column), pa.scalar(key), "first")
        return pc.scalar(self._value(node))

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> pc.Expression:
        if isinstance(op, ast.In | ast.NotIn):
            if isinstance(right, ast.List | ast.Tuple | ast.Set):
                test = self._build(left).isin([self._value(item) for item in right.elts])
            else:
                test = pc.match_substring(self._build(right), self._value(left))
            return test if isinstance(op, ast.In) else ~test
        if ast.unparse(right) in ("None", "null") and isinstance(op, ast.Is | ast.Eq | ast.IsNot | ast.NotEq):
            return self._build(left).is_null() if isinstance(op, ast.Is | ast.Eq) else self._build(left).is_valid()
        kind = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}.get(type(op), type(op))
        return _COMPARISONS[kind](self._build(left), self._build(right))

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.Name(name) if name in _WORDS:
                return _WORDS[name]
        raise self._refuse(f"{ast.unparse(node)} is not a column, a number or text in quotes")
