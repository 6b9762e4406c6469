"""On-disk cache of compiled kernels, keyed by a digest of all inputs to the compilation.

Numba's own cache is not invalidated when a callee in another file changes, and two processes that compile
different signatures of one function can overwrite each other's entries.
"""

import hashlib
import logging
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
import platformdirs
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

_EXCLUDED_PACKAGES = {"numba", "numpy", "llvmlite", *sys.stdlib_module_names}
_INTRINSIC_MODULES = ("simd", "struct", "dispatch", "records")
"""Modules of this package that emit LLVM IR. Their entire source is part of every cache key."""


class KernelCache(NullCache):
    """A Numba cache with one atomically written file per signature. An unreadable entry is a cache miss."""

    def __init__(self, function: Callable[..., Any], boundscheck: bool) -> None:
        self._function, self._boundscheck = function, boundscheck

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        try:
            serialized = pickle.loads(self._get_cache_path(sig, target_context.codegen()).read_bytes())
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return None
        return CompileResult._rebuild(target_context, *serialized)

    def save_overload(self, sig: Any, data: Any) -> None:
        if data.library.has_dynamic_globals:  # The code embeds addresses that are valid only in this process.
            return
        try:
            path = self._get_cache_path(sig, data.codegen)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                Path(directory, "kernel.tmp").write_bytes(serialize.dumps(data._reduce()))
                Path(directory, "kernel.tmp").replace(path)
        except (OSError, RuntimeError):  # platformdirs raises RuntimeError without a home directory.
            _warn_cache_unwritable()

    def _get_cache_path(self, sig: Any, codegen: Any) -> Path:
        fields = [getattr(argument_type, "fields", None) for argument_type in sig]
        build_key = (
            _compute_toolchain_digest(),
            codegen.magic_tuple(),
            self._boundscheck,
            bool(numba.config.BOUNDSCHECK),
        )
        digest = compute_digest(self._function, repr((sig, fields, build_key)))
        return platformdirs.user_cache_path("ripieno") / "kernels" / f"{self._function.__name__}-{digest}"


def compute_digest(*values: Any) -> str:
    """Return a hex digest of `values`. A function's includes the constants and functions that it uses."""
    return hashlib.sha256(repr(list(_iter_fingerprint(values, set(), ()))).encode()).hexdigest()[:24]


def _iter_fingerprint(value: Any, visited: set[Any], names: tuple[str, ...]) -> Iterator[Any]:
    """Yield the components of `value` that affect compilation, recursively.

    `visited` holds the functions and modules already expanded. `names` are the names that the enclosing
    function references, and select which attributes of a module are included.
    """
    value = getattr(value, "py_func", value)
    if isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        for element in value:
            yield from _iter_fingerprint(element, visited, names)
    elif isinstance(value, np.ndarray):
        yield value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        yield from _iter_fingerprint(value.co_consts, visited, names)
    elif isinstance(value, FunctionType):
        yield value.__module__, value.__qualname__
        if value not in visited and _is_tracked_module(value.__module__):
            visited.add(value)
            names = tuple(_iter_referenced_names(value.__code__))
            referenced_globals = tuple(value.__globals__.get(name) for name in names)
            closure_values = tuple(cell.cell_contents for cell in value.__closure__ or ())
            yield from _iter_fingerprint(
                (value.__code__, value.__defaults__, referenced_globals, closure_values), visited, names
            )
    elif isinstance(value, ModuleType):
        yield value.__name__
        if (value, names) not in visited and _is_tracked_module(value.__name__):
            visited.add((value, names))
            yield from _iter_fingerprint(tuple(vars(value).get(name) for name in names), visited, names)
    elif isinstance(value, type) and issubclass(value, tuple):
        yield repr(value), getattr(value, "_fields", None)
    else:
        yield repr(value)


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)


def _is_tracked_module(module: str) -> bool:
    """Return whether the functions and constants of `module` are fingerprinted individually."""
    return module.partition(".")[0] not in _EXCLUDED_PACKAGES and (
        module.removeprefix(f"{__package__}.") not in _INTRINSIC_MODULES
    )


@cache
def _compute_toolchain_digest() -> str:
    """Return a digest of the Numba and Python versions, and of the code generation modules' source."""
    sources = (Path(__file__).with_stem(name).read_bytes() for name in ("kernel", *_INTRINSIC_MODULES))
    return compute_digest(numba.__version__, sys.version_info[:2], *sources)


@cache
def _warn_cache_unwritable() -> None:
    logging.getLogger("ripieno").warning(
        "The kernel cache directory is not writable, so every process recompiles the model. "
        "Set XDG_CACHE_HOME to a writable directory."
    )
