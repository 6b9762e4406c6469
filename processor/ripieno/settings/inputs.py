"""Field mappings for existing topics that are consumed as input."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ripieno.settings.section import ONE_OR_MANY, Section
from ripieno_common.protocol.limits import MAX_ATTRIBUTES, MAX_NAME_LENGTH

ARRAY_MARKER = "[]"
ITEM_FIELDS = ("title", "categories", "parent", "available", "expires", "embedding")
_EVENT_PATH_FIELDS = ("ts", "type", "id", "previous", "value", "quantity", "placement", "variant")
_EVENT_ONLY_FIELDS = (*_EVENT_PATH_FIELDS, "auto_alias", "types", "default_type", "since")
_DISALLOWED_FIELDS_BY_KIND = {
    "events": (*ITEM_FIELDS, "attributes", "deleted"),
    "items": ("user", *_EVENT_ONLY_FIELDS),
    "users": ("item", *ITEM_FIELDS, *_EVENT_ONLY_FIELDS),
}

FieldPath = Annotated[str, Field(pattern=r"^([^.\[\]]+(\.[^.\[\]]+)*(\[\])?|\[\])(\.[^.\[\]]+)*$")]
FieldPaths = Annotated[tuple[FieldPath, ...], ONE_OR_MANY]
Values = Annotated[tuple[str | bool | int | float, ...], ONE_OR_MANY]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class InputTopic(Section):
    """An existing topic of events, items or users, and the path of each field in its messages.

    A field has one or more dotted paths; the first with a value is used. `[]` in a path marks the array
    to fan out: each element yields one event.
    """

    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$", description="Topic name.")
    kind: Literal["events", "items", "users"] = Field(
        "events", description="Entity type of the topic's messages."
    )
    user: FieldPaths = Field(("user",), min_length=1, description="Path of the user id.")
    item: FieldPaths = Field(("item",), description="Path of the item id.")
    ts: FieldPaths = Field(
        ("ts",), description="Path of the event time. If absent, the record's timestamp is used."
    )
    type: FieldPaths = Field(("type",), description="Path of the event type.")
    id: FieldPaths = Field((), description="Path of the event id, used for deduplication.")
    previous: FieldPaths = Field(("previous",), description="Path of the anonymous id in an alias.")
    value: FieldPaths = Field((), description="Path of the event's value, such as its revenue.")
    quantity: FieldPaths = Field((), description="Path of the quantity, which multiplies `value`.")
    placement: FieldPaths = Field(("placement",), description="Path of a `shown` event's placement.")
    variant: FieldPaths = Field(("variant",), description="Path of a `shown` event's variant.")
    auto_alias: bool = Field(
        False, description="Merge `previous` into `user` on every message that has both, not only an alias."
    )
    types: dict[str, Name] | None = Field(
        None, description="Maps the topic's event types to Ripieno's. If set, other types are skipped."
    )
    default_type: Name | None = Field(None, description="Type assigned to an event that has none.")
    where: dict[FieldPath, Values] = Field(
        {}, description="Learn a message only if every path has one of the listed values."
    )
    unless: dict[FieldPath, Values] = Field(
        {}, description="Skip a message if any path has one of the listed values."
    )
    since: datetime | None = Field(None, description="Skip events before this time (UTC by default).")
    title: FieldPaths = Field(("title",), description="Path of the item's title.")
    categories: FieldPaths = Field(
        ("categories",), description="Path of the item's category or category list."
    )
    parent: FieldPaths = Field(("parent",), description="Path of the id of the item's parent product.")
    available: FieldPaths = Field(("available",), description="Path of the availability flag or stock count.")
    expires: FieldPaths = Field(("expires",), description="Path of the item's expiry time.")
    embedding: FieldPaths = Field(("embedding",), description="Path of the item's embedding vector.")
    attributes: dict[Name, FieldPaths] = Field(
        {}, max_length=MAX_ATTRIBUTES, description="Path of each item or user attribute, by attribute name."
    )
    deleted: dict[FieldPath, Values] = Field(
        {},
        description="Withdraw the item, or clear the attributes, if any path has one of the listed values.",
    )

    @property
    def since_ms(self) -> int | None:
        """`since` in Unix milliseconds."""
        if self.since is None:
            return None
        return round(self.since.replace(tzinfo=self.since.tzinfo or UTC).timestamp() * 1000)

    @property
    def array_paths(self) -> set[str]:
        """The paths of the arrays marked with `[]`. Validation allows at most one."""
        field_names = ("user", "item", "where", "unless", *_EVENT_PATH_FIELDS, *ITEM_FIELDS, "deleted")
        fields = (*(getattr(self, name) for name in field_names), *self.attributes.values())
        return {path.partition(ARRAY_MARKER)[0] for paths in fields for path in paths if ARRAY_MARKER in path}

    @model_validator(mode="after")
    def _validate_single_array(self) -> Self:
        if len(self.array_paths) > 1:
            raise ValueError(
                f"only one array can be fanned out, not {' and '.join(sorted(self.array_paths))}"
            )
        return self

    @model_validator(mode="after")
    def _validate_fields_for_kind(self) -> Self:
        if self.kind != "events" and self.array_paths:
            raise ValueError(f'paths must not contain {ARRAY_MARKER} where kind = "{self.kind}"')
        for name in _DISALLOWED_FIELDS_BY_KIND[self.kind]:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f'{name} has no meaning where kind = "{self.kind}"')
        return self
