"""The mapping of event type names to the codes in `Event.type`."""

from typing import ClassVar

import numpy as np

from ripieno.models.event import MAX_EVENT_TYPES
from ripieno.pipeline.blocks.parts import EventTypesUpdate
from ripieno.pipeline.ids.name_table import NameTable
from ripieno_common.protocol.limits import normalize_event_type


class EventTypeEncoder(NameTable):
    """Assigns codes to the most frequent event types. A new type reuses the code of the type it evicts."""

    CAPACITY: ClassVar[int] = MAX_EVENT_TYPES

    names: list[str] = []  # noqa: RUF012
    """The normalized name of each code, from 1."""

    def encode_types(self, event_types: list[str | None]) -> tuple[np.ndarray, dict[int, EventTypesUpdate]]:
        """Return the code of each of `event_types`, and the updates by the index of the event they precede.

        The code is 0 for an event with no type, and for a type that the table rejects.
        """
        normalized_names = {name: normalize_event_type(name) for name in filter(None, set(event_types))}
        codes_by_name = {name: code for code, name in enumerate(self.names, 1)}
        codes, updates = bytearray(len(event_types)), {}
        for index, event_type in enumerate(event_types if normalized_names else ()):
            if not event_type:
                continue
            evicted_name = self.record_name(name := normalized_names[event_type])
            if name not in codes_by_name and name in self:
                code = len(self.names) + 1 if evicted_name is None else codes_by_name.pop(evicted_name)
                codes_by_name[name], self.names[code - 1 : code] = code, [name]
                updates[index] = EventTypesUpdate([*self.names])
            codes[index] = codes_by_name.get(name, 0)
        return np.frombuffer(codes, np.uint8), updates
