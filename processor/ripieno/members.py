"""The public API for writing a custom `Member`. Test one with `ripieno.checks.check_member`."""

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, USER, per_item, per_user
from ripieno.models.event import Event
from ripieno.models.members.member import Item, Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

__all__ = [
    "ITEM",
    "USER",
    "Candidates",
    "Event",
    "History",
    "Item",
    "Links",
    "Member",
    "ModelSettings",
    "Proposals",
    "Query",
    "kernel",
    "per_item",
    "per_user",
]
