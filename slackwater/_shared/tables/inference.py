"""Arrow types for rows that came without any, from JSON or a workbook."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.table import Record, by_column, chunks


def inferred_schema(columns: Sequence[str], rows: Iterable[Record]) -> Any:
    """A column whose cells have no common type is text."""
    pyarrow = require("pyarrow")
    types = dict.fromkeys(columns, pyarrow.null())
    for chunk in chunks(rows):
        for name, cells in by_column(columns, chunk).items():
            try:
                # Arrow would take True for 1.0, and drop the time of day beside a date.
                kinds = {type(cell) for cell in cells} - {type(None)}
                is_mixed = len(kinds) > 1 and kinds != {int, float}
                found = pyarrow.string() if is_mixed else pyarrow.array(cells).type
                both = [pyarrow.schema({name: kind}) for kind in (types[name], found)]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError):
                types[name] = pyarrow.string()
    # Parquet cannot hold an object without fields.
    return pyarrow.schema({n: "str" if "struct<>" in str(t) else t for n, t in types.items()})


def typed_batches(rows: Iterable[Record], schema: Any) -> Iterator[Any]:
    pyarrow = require("pyarrow")
    texts = [field.name for field in schema if field.type == pyarrow.string()]
    yield pyarrow.RecordBatch.from_pylist([], schema)
    for chunk in chunks(rows):
        columns = by_column(schema.names, chunk)
        for name in texts:
            columns[name] = [None if cell is None else cell_text(cell) for cell in columns[name]]
        yield pyarrow.record_batch(columns, schema)
