"""The ranker's textual metadata: ids, titles, categories, parents and attributes."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from msgspec import Struct, field

from ripieno.pipeline.ids.vocabulary import Vocabulary
from ripieno_common.tabular.columns import normalize_name

AttributeValue = str | float | tuple[str, ...]

CATEGORIES, PARENT, TITLE, ITEM = BUILT_IN_ATTRIBUTES = ("categories", "parent", "title", "item")
"""Names that a condition or a cap can use in addition to the items' custom attributes."""

_MIN_CHANGE_LOG_SIZE, _ITEMS_PER_CHANGE = 1024, 64


@lru_cache(maxsize=4096)
def normalize_attribute_name(name: str) -> str:
    """Return the lookup key of `name`. As in file columns, `Unit price` and `unit_price` are equal."""
    key = normalize_name(name) or name
    return CATEGORIES if key == "category" else key


@lru_cache(maxsize=2)
def _to_lowercase_set(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(str.lower, names))


class Catalog(Struct, dict=True, forbid_unknown_fields=True):
    """Vocabularies and item metadata. Items, categories and parents are referenced by vocabulary row."""

    users: Vocabulary = field(default_factory=Vocabulary)
    items: Vocabulary = field(default_factory=Vocabulary)
    categories: Vocabulary = field(default_factory=Vocabulary)
    titles: dict[int, str] = {}
    categories_by_item: dict[int, list[int]] = {}
    seq: int = -1
    """Sequence number of the last event, or -1 before the first."""
    watermark_ms: int = 0
    """Event-time watermark at that event."""
    parents: Vocabulary = field(default_factory=Vocabulary)
    parent_by_item: dict[int, int] = {}
    attributes: dict[int, dict[str, AttributeValue]] = {}
    """By item row, then by normalized attribute name."""
    attribute_names: dict[str, str] = {}
    """The first original spelling of each normalized name. A name stays valid after its last item is gone."""

    def __post_init__(self) -> None:
        self.changed_items: list[int] = []
        """Change log of added or updated items.

        When it grows too long it is replaced by a new list object, which signals readers to rebuild their
        caches.
        """

    @property
    def has_variants(self) -> bool:
        return bool(self.parent_by_item)

    def fits_capacity(self, user_capacity: int, item_capacity: int) -> bool:
        """Return whether all row references are valid and fit `user_capacity` and `item_capacity` rows."""
        referenced_items = (*self.titles, *self.categories_by_item, *self.parent_by_item, *self.attributes)
        is_valid = all(0 < item < len(self.items.names) for item in referenced_items)
        is_valid &= all(0 < parent < len(self.parents.names) for parent in self.parent_by_item.values())
        return (
            is_valid and self.users.fits_capacity(user_capacity) and self.items.fits_capacity(item_capacity)
        )

    def add_items(self, item_ids: Iterable[str]) -> None:
        """Assign rows to the unknown ids in `item_ids`, and log them as changed."""
        new_rows = self.items.add_names(item_ids)
        self.items.restore_dropped(new_rows)
        self._mark_changed(new_rows.values())

    def drop_items(self, items: list[int]) -> None:
        """Delete the metadata of the rows `items`, and free the rows."""
        for item in items:
            self.update_item(item, None, (), None, {})
        self.items.drop_rows(items)

    def update_item(
        self,
        item: int,
        title: str | None,
        categories: tuple[str, ...],
        parent: str | None,
        attributes: Mapping[str, AttributeValue],
    ) -> None:
        """Replace all metadata of the row `item`. None or an empty collection clears a field."""
        for table in (self.titles, self.categories_by_item, self.parent_by_item, self.attributes):
            table.pop(item, None)
        if title is not None:
            self.titles[item] = title
        self.categories.add_names(categories)
        if rows := self.categories.get_known_rows(categories):
            self.categories_by_item[item] = rows
        if parent is not None:
            self._mark_changed(self.items.get_known_rows(self.parents.add_names([parent])))
            self.parent_by_item[item] = self.parents.rows[parent]
        for name, value in attributes.items():
            self.attribute_names.setdefault(key := sys.intern(normalize_attribute_name(name)), name)
            self.attributes.setdefault(item, {})[key] = value
        self._mark_changed([item])

    def has_attribute(self, attribute: str) -> bool:
        """Return whether `attribute` is built in, or has ever been set on an item."""
        key = normalize_attribute_name(attribute)
        return key in BUILT_IN_ATTRIBUTES or key in self.attribute_names

    def list_attribute_names(self) -> list[str]:
        """Return the built-in and custom attribute names, in their original spelling."""
        built_in_names = {name: name for name in BUILT_IN_ATTRIBUTES}
        return list((built_in_names | self.attribute_names).values())

    def iter_attribute_values(self, key: str, items: Iterable[int]) -> Iterator[Sequence[str | float]]:
        """Yield the values of the normalized attribute `key` for each row in `items`; empty if unset."""
        empty_attributes: dict[str, AttributeValue] = {}
        for item in items:
            value = self.attributes.get(item, empty_attributes).get(key, ())
            values = value if isinstance(value, tuple) else (value,)
            yield (*values, *self._get_built_in_values(key, item)) if key in BUILT_IN_ATTRIBUTES else values

    def is_in_categories(self, item: int, categories: tuple[str, ...]) -> bool:
        """Return whether the row `item` is in any of `categories`, ignoring case."""
        item_categories = self._get_built_in_values(CATEGORIES, item) if categories else ()
        return not _to_lowercase_set(categories).isdisjoint(map(str.lower, item_categories))

    def find_items_in_categories(self, categories: tuple[str, ...]) -> list[int]:
        """Return the rows of the items in any of `categories`, ignoring case."""
        if not categories:
            return []
        return [item for item in self.categories_by_item if self.is_in_categories(item, categories)]

    def search_items(self, text: str, max_count: int) -> list[int]:
        """Return at most `max_count` item rows that match `text`.

        An exact id match comes first, then the items whose id or title contains every word of `text`,
        ignoring case.
        """
        words, titles = text.lower().split(), self.titles
        texts = enumerate(
            f"{item_id} {titles.get(item, '')}".lower() for item, item_id in enumerate(self.items.names)
        )
        matching_items = (
            item
            for item, item_text in texts
            if words and words[0] in item_text and all(map(item_text.__contains__, words))
        )
        exact_matches = self.items.get_known_rows([text, text.strip()])
        return list(dict.fromkeys([*exact_matches, *islice(matching_items, max_count)]))[:max_count]

    def _get_built_in_values(self, key: str, item: int) -> Sequence[str]:
        item_id = self.items.names[item]
        if key == CATEGORIES:
            return [self.categories.names[row] for row in self.categories_by_item.get(item, ())]
        if key == PARENT:
            # A parent that is also an item is grouped with its variants.
            row = self.parent_by_item.get(item) or self.parents.rows.get(item_id)
            return [self.parents.names[row]] if row else ()
        text = item_id if key == ITEM else self.titles.get(item)
        return [text] if text else ()

    def _mark_changed(self, items: Iterable[int]) -> None:
        self.changed_items += items
        if len(self.changed_items) > _MIN_CHANGE_LOG_SIZE + len(self.items.names) // _ITEMS_PER_CHANGE:
            self.changed_items = []
