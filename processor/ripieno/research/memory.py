"""A check that rejects a job before it starts if it exceeds the available memory."""

import psutil

from ripieno.errors import UserError

GIB = 2**30


def require_memory(
    required_bytes: float, job_description: str, hint: str = "Use --limit to read part of the log."
) -> None:
    """Raise `UserError`, with `job_description` and `hint`, unless `required_bytes` are available."""
    available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise UserError(
            f"{job_description} needs about {required_bytes / GIB:,.1f} GiB of memory; "
            f"{available_bytes / GIB:,.1f} GiB are available. {hint}"
        )
