"""Structs: objects whose attributes and methods are accessible from both Python and kernels.

A struct stores its scalars, and the addresses of its arrays and nested structs, in a table of 8-byte words. A
kernel receives only the table's address, so the call overhead is independent of the number of fields. Python
floats are stored as float32. Other attributes, such as dictionaries, are visible only to Python.
"""

from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from llvmlite import ir
from numba import extending, from_dtype, types
from numba.core import cgutils, errors, rewrites
from numba.core import ir as numba_ir
from numba.core.typing import templates
from numba.np.arrayobj import populate_array

from ripieno.compute.cache import compute_digest

_TABLE_WORDS = 128
_WORD = ir.IntType(64)
_SCALAR_TYPES = {bool: types.boolean, int: types.int64, float: types.float32}
_ASSIGNABLE_PYTHON_TYPES = {"b": (bool,), "i": (bool, int), "f": (bool, int, float)}
"""The types that Python code may assign to a scalar field, by the field's dtype kind."""
_ASSIGNABLE_NUMBA_TYPES = {
    types.Boolean: (types.Boolean,),
    types.Integer: (types.Boolean, types.Integer),
    types.Float: (types.Boolean, types.Integer, types.Float),
}
"""The types that a kernel may assign to a scalar field. Only Python can replace an array or a struct."""


class Field(NamedTuple):
    """The position of a field in its struct's table, and its type."""

    word_offset: int
    numba_type: Any


class _ScalarDescriptor:
    """Reads a scalar field from the table. A `__getattr__` would slow down all other attribute access."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, struct: "Struct | None", _: type) -> Any:
        try:
            return self if struct is None else struct._scalars[self._name].item()
        except KeyError:
            raise AttributeError(self._name) from None


class Struct:
    """The base class of structs.

    A field keeps the type of its first value. All fields must be assigned before the first kernel call.
    """

    _address: int
    _table: np.ndarray
    _fields: dict[str, Field]
    _scalars: dict[str, np.ndarray]
    _argument_types: tuple[Any, ...] = ()
    """The parameter types of the methods that a `MethodTable` calls. Empty for other structs."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        self = super().__new__(cls)
        table = np.zeros(_TABLE_WORDS, np.int64)
        vars(self).update(_table=table, _address=table.ctypes.data, _fields={}, _scalars={}, _word_count=0)
        return self

    def __init_subclass__(cls) -> None:
        for name in _get_kernel_methods(cls):
            _register_method(name)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} contains memory addresses, so it cannot be copied or pickled. "
            "Use `snapshot` and `restore`."
        )

    @cached_property
    def _numba_type_(self) -> "StructType":
        return StructType(type(self), self._fields, self._argument_types)

    if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if isinstance(value, np.generic):
                value = value.item()
            if name in self._scalars:
                scalar = self._scalars[name]
                if type(value) not in _ASSIGNABLE_PYTHON_TYPES[scalar.dtype.kind]:
                    raise TypeError(
                        _format_type_mismatch(type(self), name, scalar.dtype, type(value).__name__)
                    )
                scalar[0] = value
            elif type(value) in _SCALAR_TYPES:
                numba_type = _SCALAR_TYPES[type(value)]
                self._scalars[name] = self._write_field(name, numba_type, [0]).view(str(numba_type))[:1]
                self._scalars[name][0] = value
                if not hasattr(type(self), name):
                    setattr(type(self), name, _ScalarDescriptor(name))
            elif name not in vars(self) or vars(self)[name] is not value:
                if isinstance(value, np.ndarray):
                    value = value if value.flags.c_contiguous else value.copy()
                    self._write_field(
                        name, _get_array_type(value.dtype, value.ndim), [value.ctypes.data, *value.shape]
                    )
                elif isinstance(value, Struct):
                    self._write_field(name, value._numba_type_, [value._address])
                elif name in self._fields:
                    raise TypeError(
                        _format_type_mismatch(
                            type(self), name, self._fields[name].numba_type, type(value).__name__
                        )
                    )
                vars(self)[name] = value

    def get_field_address(self, name: str) -> int:
        """Return the address of the table entry of field `name`. Replacing an array does not change it."""
        return self._address + self._fields[name].word_offset * self._table.itemsize

    def locate_public_scalars(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the field table, and the index in it of each scalar whose name has no leading underscore."""
        names = (name for name in self._scalars if not name.startswith("_"))
        return self._table, np.array([self._fields[name].word_offset for name in names], np.int64)

    def _write_field(self, name: str, numba_type: Any, words: list[int]) -> np.ndarray:
        """Write `words` to field `name`, which is created on first use, and return a view of its entry."""
        if name not in self._fields:
            if vars(self)["_word_count"] + len(words) > _TABLE_WORDS:
                raise TypeError(
                    f"{type(self).__name__}.{name} exceeds the limit of {_TABLE_WORDS} words per struct. "
                    "Move some fields into a nested struct."
                )
            self._fields[name] = Field(vars(self)["_word_count"], numba_type)
            vars(self)["_word_count"] += len(words)
        field = self._fields[name]
        if field.numba_type != numba_type:
            raise TypeError(_format_type_mismatch(type(self), name, field.numba_type, numba_type))
        self._table[field.word_offset : field.word_offset + len(words)] = words
        return self._table[field.word_offset : field.word_offset + len(words)]


class StructType(types.Type):
    """The Numba type of a struct.

    Its name includes a digest of the layout and the kernel methods, so changing either invalidates the cache.
    """

    def __init__(self, cls: type, fields: dict[str, Field], argument_types: tuple[Any, ...]) -> None:
        self.cls, self.fields, self.argument_types = cls, dict(fields), argument_types
        layout = repr(
            (fields, [(numba_type, getattr(numba_type, "fields", None)) for numba_type in argument_types])
        )
        super().__init__(f"{cls.__name__}_{compute_digest(layout, _compute_code_digest(cls))}")


@cache
def _get_array_type(dtype: np.dtype, dimensions: int) -> Any:
    return types.Array(from_dtype(dtype), dimensions, "C")


def _get_kernel_methods(cls: type) -> dict[str, Any]:
    return {name: method for name in dir(cls) if extending.is_jitted(method := getattr(cls, name))}


@cache
def _compute_code_digest(cls: type) -> str:
    return compute_digest(repr(cls), *_get_kernel_methods(cls).items())


def _format_type_mismatch(cls: type, name: str, numba_type: Any, actual_type: Any) -> str:
    return (
        f"{cls.__name__}.{name} has type {numba_type}, and cannot be assigned {actual_type}. "
        "A field keeps the type of its first value: initialize a float field with 0.0, not 0."
    )


@rewrites.register_rewrite("after-inference")
class _RejectLossyStores(rewrites.Rewrite):
    """Raises a typing error for a lossy assignment to a struct field, which Numba would silently truncate.

    It never rewrites the IR, and ignores types other than `StructType`.
    """

    def match(self, _: Any, block: Any, typemap: Any, __: Any) -> bool:
        for store in block.find_insts(numba_ir.SetAttr):
            struct, actual_type = typemap[store.target.name], types.unliteral(typemap[store.value.name])
            if isinstance(struct, StructType):
                numba_type = struct.fields[store.attr].numba_type
                if not isinstance(actual_type, _ASSIGNABLE_NUMBA_TYPES.get(type(numba_type), ())):
                    raise errors.TypingError(
                        _format_type_mismatch(struct.cls, store.attr, numba_type, actual_type), store.loc
                    )
        return False


@extending.register_model(StructType)
class _StructDataModel(extending.models.PrimitiveModel):
    """Represents a struct as the address of its table."""

    def __init__(self, manager: Any, numba_type: StructType) -> None:
        super().__init__(manager, numba_type, _WORD)


@extending.unbox(StructType)
def _unbox_struct(_: StructType, struct: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(struct, "_address")
    value = c.pyapi.long_as_longlong(address)
    c.pyapi.decref(address)
    return extending.NativeValue(value)


@templates.infer_getattr
class _StructAttributeTemplate(templates.AttributeTemplate):
    """Infers the type of a struct's field or kernel method."""

    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        if name in struct.fields:
            return struct.fields[name].numba_type
        method = types.Dispatcher(getattr(struct.cls, name))

        class MethodTemplate(templates.AbstractTemplate):
            key = (StructType, name)

            def generic(self, args: Any, kws: Any) -> Any:
                return method.get_call_type(self.context, (struct, *map(_widen_type, args)), kws).as_method()

        return types.BoundFunction(MethodTemplate, struct)


def _widen_type(numba_type: Any) -> Any:
    """Map integer types to int64 and literals to their base type, so that a method is compiled only once."""
    return types.int64 if isinstance(numba_type, types.Integer) else types.unliteral(numba_type)


@cache
def _register_method(name: str) -> None:
    """Register the lowering of calls to the kernel method `name`, for all struct classes."""

    @extending.lower_builtin((StructType, name), StructType, types.VarArg(types.Any))
    def lower_call(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        method = context.get_function(types.Dispatcher(getattr(sig.args[0].cls, name)), sig)
        context.add_linking_libs(method.libs)
        return method(builder, args)


def _get_word_pointer(builder: Any, table: Any, word_offset: int) -> Any:
    return builder.gep(builder.inttoptr(table, _WORD.as_pointer()), [_WORD(word_offset)])


def _get_scalar_pointer(context: Any, builder: Any, table: Any, field: Field) -> Any:
    pointer = _get_word_pointer(builder, table, field.word_offset)
    return builder.bitcast(pointer, context.get_data_type(field.numba_type).as_pointer())


@extending.lower_getattr_generic(StructType)
def _lower_getattr(context: Any, builder: Any, struct: StructType, table: Any, name: str) -> Any:
    field = struct.fields[name]
    numba_type = field.numba_type

    def load_word(index: int) -> Any:
        value = builder.load(_get_word_pointer(builder, table, field.word_offset + index))
        # Only Python can replace an array or a struct, so LLVM may hoist these loads out of loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(numba_type, StructType):
        return load_word(0)
    if not isinstance(numba_type, types.Array):
        return context.unpack_value(builder, numba_type, _get_scalar_pointer(context, builder, table, field))
    element_type = context.get_data_type(numba_type.dtype)
    shape = [load_word(1 + axis) for axis in range(numba_type.ndim)]
    strides = [_WORD(context.get_abi_sizeof(element_type))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(numba_type)(context, builder)
    data = builder.inttoptr(load_word(0), element_type.as_pointer())
    populate_array(array, data, shape, strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@extending.lower_setattr_generic(StructType)
def _lower_setattr(context: Any, builder: Any, sig: Any, args: Any, name: str) -> None:
    field = sig.args[0].fields[name]
    value = context.cast(builder, args[1], sig.args[1], field.numba_type)
    context.pack_value(
        builder, field.numba_type, value, _get_scalar_pointer(context, builder, args[0], field)
    )


@extending.intrinsic
def zero_row(_: Any, field_address: Any, row: Any, row_bytes: Any) -> Any:
    """Zero row `row`, of `row_bytes` bytes, of the array field at `field_address`, if that row exists."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        field_address, row, row_bytes = values
        start = builder.add(
            builder.load(_get_word_pointer(builder, field_address, 0)), builder.mul(row, row_bytes)
        )
        with builder.if_then(
            builder.icmp_unsigned("<", row, builder.load(_get_word_pointer(builder, field_address, 1)))
        ):
            cgutils.memset(builder, builder.inttoptr(start, cgutils.voidptr_t), row_bytes, 0)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), lower
