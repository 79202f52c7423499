"""Arrow and Polars widen the float32 that was typed as 4.7 to 4.699999809265137.

By way of text, which each library writes with the fewest digits, it stays 4.7.
"""

from typing import Any

from slackwater._shared.extras import require


def arrow_values(column: Any) -> list[Any]:
    """The cells of an Arrow column, as Python's values."""
    pyarrow = require("pyarrow")
    as_text = _in_arrow(pyarrow, column.type, pyarrow.string())
    as_double = _in_arrow(pyarrow, column.type, pyarrow.float64())
    if as_text != as_double:
        column = column.cast(as_text).cast(as_double)
    return list(column.to_pylist(maps_as_pydicts="strict"))


def _in_arrow(pyarrow: Any, kind: Any, instead: Any) -> Any:
    def replaced(kind: Any) -> Any:
        if pyarrow.types.is_struct(kind):
            return pyarrow.struct([field.with_type(replaced(field.type)) for field in kind])
        if pyarrow.types.is_map(kind):
            return pyarrow.map_(kind.key_type, replaced(kind.item_type))
        if pyarrow.types.is_dictionary(kind):
            return replaced(kind.value_type)
        if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
            return pyarrow.large_list(replaced(kind.value_type))
        return instead if kind == pyarrow.float32() else kind

    return replaced(kind)


def polars_widened(frame: Any) -> Any:
    polars = require("polars")

    def replaced(kind: Any, instead: Any) -> Any:
        if isinstance(kind, polars.Struct):
            return polars.Struct({f.name: replaced(f.dtype, instead) for f in kind.fields})
        if isinstance(kind, polars.List | polars.Array):
            return polars.List(replaced(kind.inner, instead))
        return instead if kind == polars.Float32 else kind

    return frame.with_columns(
        column.cast(as_text).cast(as_double)
        for column in frame.get_columns()
        if (as_text := replaced(column.dtype, polars.String))
        != (as_double := replaced(column.dtype, polars.Float64))
    )


def has_float32(kind: Any) -> bool:
    pyarrow = require("pyarrow")
    return bool(
        _in_arrow(pyarrow, kind, pyarrow.null()) != _in_arrow(pyarrow, kind, pyarrow.int8())
    )
