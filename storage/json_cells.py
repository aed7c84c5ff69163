"""Values inside a column of JSON, as Arrow arrays. Each row may hold any type, so its user says which is wanted."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa


def values_at(column: pa.ChunkedArray, path: Sequence[str | int], wanted: pa.DataType | None) -> pa.Array:
    """What is not of the `wanted` kind is null. Text is taken for what it spells, since a CSV file has nothing else."""
    # The rows of a group hold the same text.
    encoded = column.combine_chunks().dictionary_encode()
    found = [_inside(text, path) for text in encoded.dictionary.to_pylist()]
    if wanted is not None and pa.types.is_boolean(wanted):
        cells = pa.array([{"true": True, "false": False}.get(str(value).lower()) for value in found], pa.bool_())
    elif wanted is not None and (pa.types.is_integer(wanted) or pa.types.is_floating(wanted)):
        cells = pa.array(list(map(_number, found)), pa.float64())
    else:
        texts = [v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in found]
        cells = pa.array(texts, pa.string())
    return cells.take(encoded.indices)


def _inside(value: Any, path: Sequence[str | int]) -> Any:
    try:
        for key in path:
            value = (json.loads(value) if isinstance(value, str) else value)[key]
    except (ValueError, LookupError, TypeError):
        return None
    return value


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        return None
