"""The base class of user-facing errors."""

USER_ERROR_EXIT_CODE = 2
"""The process exit code after a `UserError`."""


class UserError(ValueError):
    """An error that the user can fix. The CLI prints only its message, and exits with code 2."""
