"""Generic access to NumPy records in kernels, so that no kernel has to list a record's fields."""

from typing import Any

from numba import extending, types


@extending.intrinsic
def unpack_record(_: Any, record: Any) -> Any:
    """Return the fields of `record` as a tuple, in the order of its dtype."""
    names = record.dtype.names
    result_type = types.Tuple([record.typeof(name) for name in names])

    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            context.get_getattr(record, name)(context, builder, record, arguments[0], name) for name in names
        ]
        return context.make_tuple(builder, result_type, values)

    return result_type(record), lower
