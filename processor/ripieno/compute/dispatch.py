"""Dynamic dispatch: a kernel calls methods of structs whose classes are unknown when it is compiled.

Each class is therefore compiled once and separately, and the set of callees can change at run time.
"""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ripieno.compute.kernel import kernel
from ripieno.compute.struct import Struct, StructType


class MethodTable(Struct):
    """A table of function pointers to the same kernel method of several structs. The methods return None."""

    def __init__(self, method_name: str, *example_arguments: Any) -> None:
        """Create an empty table for `method_name`, whose parameters have the types of `example_arguments`."""
        self._method_name, self._argument_types = method_name, tuple(map(numba.typeof, example_arguments))
        self.bind([])

    def bind(self, structs: Iterable[Struct]) -> None:
        """Replace the callees with `structs`, in call order, compiling their methods if necessary."""
        self._structs = list(structs)  # Keeps the structs alive, so their addresses stay valid.
        rows = [(self.compile_method(struct), struct._address) for struct in self._structs]
        self.addresses = np.array(rows, np.int64).reshape(-1, 2)

    def compile_method(self, struct: Struct) -> int:
        """Compile the method of `struct`, and return its address.

        Raises `TypeError` if the method is not a kernel, or returns a value.
        """
        method = getattr(type(struct), self._method_name)
        signature = (numba.typeof(struct), *self._argument_types)
        qualified_name = f"{type(struct).__name__}.{self._method_name}"
        if not extending.is_jitted(method):
            raise TypeError(f"{qualified_name} needs the decorator @kernel.")
        if signature not in method.overloads:
            method.compile(signature)
        compiled = method.overloads[signature]
        if compiled.signature.return_type != types.none:
            raise TypeError(f"{qualified_name} must return None, got {compiled.signature.return_type}.")
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    @kernel
    def call_all(self, arguments: tuple[Any, ...]) -> None:
        """Call the method of each bound struct with `arguments`. An exception propagates to the caller."""
        for row in self.addresses:
            _call_indirect(self, row[0], row[1], arguments)


@extending.intrinsic
def _call_indirect(_: Any, table: StructType, function: Any, struct: Any, arguments: Any) -> Any:
    """Call the method at the address `function` on the struct at the address `struct`.

    Numba casts `arguments` to `table.argument_types`, or raises a typing error.
    """
    argument_types = types.int64, *table.argument_types

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention = context.call_conv
        callee = builder.inttoptr(
            values[1], ir.PointerType(convention.get_function_type(types.none, argument_types))
        )
        call_arguments = values[2], *cgutils.unpack_tuple(builder, values[3])
        status, _ = convention.call_function(builder, callee, types.none, argument_types, call_arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(table, types.int64, types.int64, types.Tuple(table.argument_types)), lower
