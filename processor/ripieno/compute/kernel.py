"""The `kernel` decorator: Numba compilation with the project's options and cache."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

from ripieno.compute.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile `function`, which may be a method of a `State`, on its first call.

    Kernels cannot allocate: reference counting is disabled, since it would cost more than their arithmetic.
    Ripieno's kernels check array bounds only under `NUMBA_BOUNDSCHECK=1`. Those of other packages always do.
    """
    boundscheck = bool(numba.config.BOUNDSCHECK) or not function.__module__.startswith("ripieno.")
    compiled = numba.njit(
        function, nogil=True, error_model="numpy", boundscheck=boundscheck, _nrt=False, no_cfunc_wrapper=True
    )
    compiled._cache = KernelCache(function, boundscheck)
    return compiled
