"""Conventional column names for each role, and column lookup by name, position or role."""

import re
from collections.abc import Iterable, Sequence

from ripieno_common.errors import SourceError, quote_value

NO_COLUMN = "none"
MAX_DISPLAYED_COLUMNS = 50
ARRAY_MARKER = "[]"
"""In a field path, marks the array that is expanded to one row per element."""
_IGNORED_CHARACTERS_PATTERN = re.compile(r":(token|float)(_seq)?$|[\W_]")
_NUMBER_SIGN_PATTERN = re.compile(r"\b(item|product|article|customer|user) ?#\s*$")
"""`Item #` must normalize to `itemno`, not `item`."""
_ROLE_KEYWORD_PATTERN = re.compile("user|customer|mail|session|item|product|sku|time|date|type|event|id$")

VISITOR_COLUMN_NAMES = (
    *("visitorid", "visitor", "anonymousid", "userpseudoid", "fullvisitorid", "cookieid"),
    *("sessionid", "session", "usersession"),
)
"""Fallback id columns for anonymous users, from the longest-lived id to the shortest-lived."""

# Each string is a space-separated group of normalized names with equal priority. Earlier groups win.
COLUMN_NAMES_BY_ROLE = {
    "user": (
        "userid",
        "user",
        "customeruniqueid uniquecustomerid",  # If present, `customer_id` differs for each order.
        "customerid personid householdid clientid memberid shopperid buyerid playlistid uid reviewerid",
        "customer customerno customernumber client member household playlist accountid profileid",
        "visitorid visitor anonymousid username",
        "sessionid session",
        "userno usernumber userpseudoid fullvisitorid cookieid",
    ),
    "item": (
        "itemid",
        "item",
        "productid movieid contentid trackid songid articleid bookid videoid iid",
        "sku stockcode productcode itemcode asin isbn",
        "product movie track song article",
        "lineitemsku variantsku productsku itemsku",
        "productno productnumber articleno articlenumber itemno itemnumber",
    ),
    "time": (
        "timestamp ts",
        "eventtime eventtimestamp datetime",
        "time",
        "date eventdate",
        "orderdate invoicedate purchasedate transactiondate",
        "createdat",
    ),
    "type": (
        *("eventtype", "type", "event", "eventname", "action", "interactiontype", "behaviortype"),
        *("behaviourtype", "feedbacktype", "actiontype", "activitytype"),
    ),
    "rating": ("rating", "ratings", "stars", "score"),
    "id": ("eventid", "messageid", "id"),
    "quantity": (
        "quantity",
        "qty",
        "lineitemquantity",
        "orderquantity",
        "quantityordered",
        "itemquantity",
        "units",
    ),
    "title": (
        *("title", "name", "productname", "itemname", "producttitle", "movietitle", "trackname"),
        *("description", "producttype"),
    ),
    "available": ("available", "isavailable", "availability", "instock", "active", "isactive"),
    "parent": (
        *("parent", "parentid", "parentsku", "parentitemid", "parentproductid", "parentasin"),
        "itemgroupid",  # Google's product feeds
    ),
    "expires": ("expires", "expiresat", "expiry", "expirydate", "expirationdate", "validuntil"),
}
CATEGORY_LIST_COLUMN_NAMES = {"categories", "genres", "tags"}
CATEGORY_COLUMN_NAMES = CATEGORY_LIST_COLUMN_NAMES | {
    *("category", "categoryid", "categoryname", "subcategory", "productcategory", "producttype"),
    *("categoryl1", "categoryl2", "categoryl3", "genre", "department", "brand", "class"),
}
AVAILABILITY_VALUES = {
    **dict.fromkeys(
        ("true", "t", "yes", "y", "instock", "available", "active", "preorder", "backorder"), True
    ),
    **dict.fromkeys(("false", "f", "no", "n", "outofstock", "unavailable", "inactive", "soldout"), False),
    "discontinued": False,
}
"""Availability by cell value, in the form that `normalize_name` returns."""
KNOWN_COLUMN_NAMES = CATEGORY_COLUMN_NAMES | {
    name
    for priority_groups in COLUMN_NAMES_BY_ROLE.values()
    for priority_group in priority_groups
    for name in priority_group.split()
}


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without punctuation, spaces or a RecBole type suffix.

    `Customer ID`, `customer_id`, `customerId` and `customer_id:token` all become `customerid`.
    """
    name = name.casefold()
    return _IGNORED_CHARACTERS_PATTERN.sub(
        "", _NUMBER_SIGN_PATTERN.sub(r"\1no", name) if "#" in name else name
    )


def format_names(names: Sequence[str]) -> str:
    """Quote and join `names` for a message. If the list is truncated, likely role columns come first."""
    suffix = ""
    if len(names) > MAX_DISPLAYED_COLUMNS:
        suffix = f" and {len(names) - MAX_DISPLAYED_COLUMNS:,} more"
        names = sorted(names, key=lambda name: not _ROLE_KEYWORD_PATTERN.search(normalize_name(name)))
    return ", ".join(quote_value(name) for name in names[:MAX_DISPLAYED_COLUMNS]) + suffix


def find_column(names: Sequence[str], requested_name: str) -> str | None:
    """Return the element of `names` that matches `requested_name` exactly or after normalization, or None."""
    if requested_name in names:
        return requested_name
    return next((name for name in names if normalize_name(name) == normalize_name(requested_name)), None)


def resolve_column(names: Sequence[str], requested_name: str, option: str) -> str:
    """Return the element of `names` that `requested_name` selects by name or 1-based position.

    If there is none, raises a `SourceError` that names the CLI `option`.
    """
    if (name := find_column(names, requested_name)) is not None:
        return name
    if requested_name.isdecimal() and 1 <= int(requested_name) <= len(names):
        return names[int(requested_name) - 1]
    raise SourceError(
        f"{option}: there is no column {quote_value(requested_name)}. The columns are {format_names(names)}."
    )


def group_by_priority(names: Iterable[str], priority_groups: Iterable[str]) -> list[list[str]]:
    """Return the `names` that match each of `priority_groups`, in priority order, omitting empty groups.

    A field of an array element, such as `events[].sku`, also matches by the part after the marker.
    """
    aliases_by_name = {
        name: {normalize_name(name), normalize_name(name.rpartition(ARRAY_MARKER)[2])} for name in names
    }
    matches = (
        [name for name, aliases in aliases_by_name.items() if aliases & set(priority_group.split())]
        for priority_group in priority_groups
    )
    return list(filter(None, matches))


def find_role_columns(names: Iterable[str], role: str) -> list[str]:
    """Return the `names` in the highest-priority matching group of conventional names for `role`."""
    return next(iter(group_by_priority(names, COLUMN_NAMES_BY_ROLE[role])), [])


def require_unambiguous(candidates: list[str], role: str) -> list[str]:
    """Return the `candidates` for `role`. Raises `SourceError` if there is more than one."""
    if len(candidates) > 1:
        raise SourceError(f"The {role} could be any of {format_names(candidates)}. Choose with --{role}-col.")
    return candidates
