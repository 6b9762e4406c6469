"""Report on which rows of an input log are learned and which are skipped."""

import logging
from collections import Counter

from ripieno.settings.rules import EventSettings
from ripieno_common.errors import quote_value
from ripieno_producers.logs import Log, format_count

MAX_REPORTED_TYPES = 10

logger = logging.getLogger("ripieno")


class InputReport(dict[str, int]):
    """Counts of skipped rows by reason. The attributes describe the columns, time span and events read."""

    def __init__(self, log: Log, source: str, settings: EventSettings | None = None) -> None:
        super().__init__(log.left_out)
        self.columns = log.columns
        self.span = log.span
        self.skipped_types: dict[str, int] = {}
        self._lines = log.report(source)
        self._warnings: list[str] = []
        if settings is not None:
            self._count_skipped_types(log, settings)
        self.events = len(log.events) - sum(self.skipped_types.values())

    @property
    def text(self) -> str:
        return "\n".join(self._lines + self._warnings)

    def log_summary(self) -> None:
        """Log the summary at INFO level, and each warning at WARNING level."""
        logger.info("%s", "\n".join(self._lines))
        for warning in self._warnings:
            logger.warning("%s", warning)

    def _count_skipped_types(self, log: Log, settings: EventSettings) -> None:
        """Count and warn about the events of `log` whose type has no weight in `settings`."""
        types = log.events["type"].drop_nulls().value_counts().sort("count", "type", descending=[True, False])
        if settings.weights and types.is_empty() and len(log.events):
            self._warnings.append(
                "No event has a type, so each has weight 1. Use --type-col to name the type column."
            )
        self.skipped_types = {
            event_type: count
            for event_type, count in types.rows()
            if settings.get_semantics(event_type) is None
        }
        reasons: Counter[str] = Counter()
        for index, (event_type, count) in enumerate(self.skipped_types.items()):
            name = f"the type {quote_value(event_type)}" if index < MAX_REPORTED_TYPES else "other types"
            reasons[f"no weight for {name}"] += count
        self.update(reasons)
        self._warnings += (
            f"Skipped {format_count(count, 'event')}: events.weights has {reason}."
            for reason, count in reasons.items()
        )
