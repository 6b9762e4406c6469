"""User-facing errors, and quoting of untrusted values in their messages."""


class SourceError(ValueError):
    """An invalid source file, option or connection setting. The message is shown to the user."""


def quote_value(value: object, max_length: int = 60) -> str:
    """Return `value` quoted for a message, truncated to `max_length` characters and escaped."""
    text = str(value)
    return repr(text if len(text) <= max_length else text[:max_length] + "...")
