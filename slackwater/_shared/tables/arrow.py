"""Between Python's rows and Arrow's columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from slackwater._shared.extras import require
from slackwater._shared.tables.cells import cell_text

T = TypeVar("T")

# Few enough that so many embeddings fit in memory as Python's floats.
CHUNK_ROWS = 512
CHUNK_BYTES = 8 << 20


def chunks(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Each has up to `most` items, and ends with the one that fills `CHUNK_BYTES`."""
    chunk, filled = [], 0
    for item in items:
        chunk.append(item)
        filled += size(item)
        if len(chunk) == most or filled >= CHUNK_BYTES:
            yield chunk
            chunk, filled = [], 0
    if chunk:
        yield chunk


def _row_bytes(row: Mapping[str, Any]) -> int:
    return sum(len(cell) if isinstance(cell, str) else 8 for cell in row.values())


def by_column(names: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    listed = list(rows)
    return {name: [row.get(name) for row in listed] for name in names}


def by_row(names: Sequence[str], columns: Iterable[Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def common_type(first: Any, second: Any) -> Any:
    """The type that holds the values of both. Raises `ArrowException` if there is none."""
    pyarrow = require("pyarrow")
    both = [pyarrow.schema({"column": kind}) for kind in (first, second)]
    return pyarrow.unify_schemas(both, promote_options="permissive").types[0]


def inferred_schema(names: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Any:
    """For rows that came without types. A column whose cells have no common type is text."""
    pyarrow = require("pyarrow")
    types = dict.fromkeys(names, pyarrow.null())
    for chunk in chunks(rows, _row_bytes, CHUNK_ROWS):
        for name, cells in by_column(names, chunk).items():
            try:
                # Arrow would take True for 1.0, and drop the time of day beside a date.
                kinds = {type(cell) for cell in cells} - {type(None)}
                is_mixed = len(kinds) > 1 and kinds != {int, float}
                found = pyarrow.string() if is_mixed else pyarrow.array(cells).type
                types[name] = common_type(types[name], found)
            except (pyarrow.ArrowException, OverflowError):
                types[name] = pyarrow.string()
    # Parquet cannot hold an object without fields.
    return pyarrow.schema({n: "str" if "struct<>" in str(t) else t for n, t in types.items()})


def typed_batches(rows: Iterable[Mapping[str, Any]], schema: Any) -> Iterator[Any]:
    """The first is empty, so that even a table without rows shows its schema."""
    pyarrow = require("pyarrow")
    texts = [field.name for field in schema if field.type == pyarrow.string()]
    yield pyarrow.RecordBatch.from_pylist([], schema)
    for chunk in chunks(rows, _row_bytes, CHUNK_ROWS):
        columns = by_column(schema.names, chunk)
        for name in texts:
            columns[name] = [None if cell is None else cell_text(cell) for cell in columns[name]]
        yield pyarrow.record_batch(columns, schema)


def arrow_rows(batches: Iterable[Any], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from by_row(names, [arrow_values(batch.column(name)) for name in names])


def arrow_values(column: Any) -> list[Any]:
    """The cells of a column, as Python's values."""
    if has_float32(column.type):
        # Widened directly, the float32 that was typed as 4.7 would be 4.699999809265137. Its text
        # has the fewest digits.
        as_text = column.cast(_float32_as("string", column.type))
        column = as_text.cast(_float32_as("float64", column.type))
    return list(column.to_pylist(maps_as_pydicts="strict"))


def has_float32(kind: Any) -> bool:
    return bool(_float32_as("string", kind) != _float32_as("float64", kind))


def _float32_as(other: str, kind: Any) -> Any:
    pyarrow = require("pyarrow")
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_float32_as(other, field.type)) for field in kind])
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(kind.key_type, _float32_as(other, kind.item_type))
    if pyarrow.types.is_dictionary(kind):
        return _float32_as(other, kind.value_type)
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return pyarrow.large_list(_float32_as(other, kind.value_type))
    return pyarrow.type_for_alias(other) if kind == pyarrow.float32() else kind


def pandas_range(schema: Any) -> list[tuple[str, Iterable[Any]]]:
    """pandas keeps an index of evenly spaced numbers in the metadata, and not in a column."""
    return [
        (str(index["name"]), range(index["start"], index["stop"], index["step"]))
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
    ]
