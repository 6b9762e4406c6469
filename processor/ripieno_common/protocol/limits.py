"""Limits and reserved values of public messages. File readers and intake share them, so that they agree."""

MAX_MESSAGE_BYTES = 262_144
MAX_NESTING_DEPTH = 32
MAX_NAME_LENGTH = 512
"""Maximum characters in an id, an event type, a category or an attribute name."""
MAX_TEXT_LENGTH = 2048
"""Maximum characters in a title or an attribute value."""
MAX_CATEGORIES = 256
MAX_ATTRIBUTES = 256
MAX_EMBEDDING_LENGTH = 8192
MAX_ATTRIBUTE_VALUES = 256
"""Maximum elements in a list-valued item attribute."""
MAX_NUMERIC_VALUE = 1e30
"""Maximum magnitude of a numeric attribute or an event value, so that sums stay finite."""
MAX_IMPRESSION_ITEMS = 1000
"""Maximum items in one impression."""
MAX_LABEL_LENGTH = 128
"""Maximum characters in an impression's placement or variant."""
MAX_FAN_OUT = 1000
"""Maximum events from one message of a mapped topic."""

MAX_EXACT_FLOAT = 2**53
"""From this magnitude on, a float64 cannot represent every integer, so it is not a valid id."""

DAY_MS = 86_400_000
MAX_CLOCK_LEAD_MS = DAY_MS
"""An event whose time is further ahead of its Kafka record's timestamp is rejected."""
MAX_CLOCK_SKEW_MS = 60_000
"""An event whose time is further ahead of its record's timestamp gets that timestamp instead."""
MAX_TIME_MS = 253_402_300_799_999
"""The end of the year 9999."""

MIN_UNIX_TIME_MS = 10**11
MIN_UNIX_TIME_US = 10**14
MIN_UNIX_TIME_NS = 10**17
"""Thresholds that infer a Unix time's unit. Each is March 1973, or the year 5138 in the next larger unit."""

PADDING_CHARACTERS = " \t\n\r\0\xa0\u200b\u3000\ufeff"
"""Characters stripped from both ends of a field. A field with no others is missing."""

PLACEHOLDER_IDS = frozenset(
    [
        *("undefined", "null", "none", "nil", "nan", "n/a", "#n/a", "<na>", "<nil>", "\\n"),
        *("(not set)", "(none)", "(null)", "(other)", "[object object]", "{}", "[]"),
        "00000000-0000-0000-0000-000000000000",
    ]
)
"""Strings that programs write for a missing id. In any letter case, they are invalid as user or item ids."""

FORGET_TYPE = "forget"
ALIAS_TYPE = "alias"
DISLIKE_TYPE = "dislike"
IMPRESSION_TYPE = "shown"
"""Reserved event types. Like all event types, they match case-insensitively."""


def is_placeholder(text: str) -> bool:
    return text.strip(PADDING_CHARACTERS).lower() in PLACEHOLDER_IDS


def normalize_event_type(event_type: str) -> str:
    return event_type.strip(PADDING_CHARACTERS).lower()
