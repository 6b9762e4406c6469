"""Reader of the fixed cluster memberships that `ripieno cluster` writes as JSON Lines."""

from pathlib import Path
from typing import Annotated

import msgspec

from ripieno.errors import UserError
from ripieno_common.errors import quote_value


class _MembershipRecord(msgspec.Struct):
    """One line of the file. An outlier has no `memberships`."""

    user: str | int
    memberships: list[Annotated[float, msgspec.Meta(ge=0, le=1e30)]] | None = None


def read_memberships(path: Path, node_count: int | None = None) -> dict[str, list[float]]:
    """Return the membership vectors in the file `path` by user id, omitting outliers.

    Raise `UserError` if the file is unreadable, invalid or has no vector, or if a vector's length is not
    `node_count`, which defaults to the length of the first.
    """
    try:
        records = msgspec.json.Decoder(_MembershipRecord).decode_lines(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the memberships in {path}: {error.strerror}.") from None
    except (UnicodeError, msgspec.MsgspecError) as error:
        raise UserError(f"{path} is not a memberships file from `ripieno cluster`: {error}") from None
    memberships = {str(record.user): record.memberships for record in records if record.memberships}
    if not memberships:
        raise UserError(f"{path} contains no memberships. Create it with `ripieno cluster`.")
    for user, row in memberships.items():
        node_count = node_count or len(row)
        if len(row) != node_count:
            raise UserError(
                f"In {path}, user {quote_value(user)} has {len(row)} memberships, "
                f"but model.nodes is {node_count}."
            )
    return memberships
