"""Memory and runtime checks that reject an oversized clustering job before it starts."""

import numpy as np
from scipy import sparse

from ripieno.errors import UserError
from ripieno.research.memory import require_memory

BYTES_PER_DOUBLE = np.dtype(np.float64).itemsize
MAX_RUNTIME_MINUTES = 15

_ERROR_HINT = "Use --method nmf with few clusters, or --limit."


def check_memory_limit(interactions: sparse.csr_array, double_count: int) -> None:
    """Raise `UserError` if `double_count` float64 values exceed the available memory."""
    require_memory(BYTES_PER_DOUBLE * double_count, _describe_job(interactions), _ERROR_HINT)


def check_runtime_limit(interactions: sparse.csr_array, estimated_seconds: float) -> None:
    """Raise `UserError` if `estimated_seconds` exceeds `MAX_RUNTIME_MINUTES`.

    The estimate comes from an operation count, not a timer, so the result is the same on every machine.
    """
    if estimated_seconds > 60 * MAX_RUNTIME_MINUTES:
        raise UserError(
            f"{_describe_job(interactions)} could take {np.ceil(estimated_seconds / 60):,.0f} minutes, "
            f"and the limit is {MAX_RUNTIME_MINUTES}. {_ERROR_HINT}"
        )


def _describe_job(interactions: sparse.csr_array) -> str:
    return f"Clustering {interactions.shape[0]:,} users and {interactions.shape[1]:,} items with this method"
