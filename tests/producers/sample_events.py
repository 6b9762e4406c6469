"""Twelve events of four users on six items, and a helper that renders them in various file layouts."""

from datetime import UTC, datetime

START_SECONDS = 1_706_735_100
EVENTS = [
    (f"{700 + user}", f"{90 + item}", (START_SECONDS + 3600 * index) * 1000)
    for index, (user, item) in enumerate(
        zip((2, 0, 3, 0, 1, 2, 1, 3, 0, 2, 1, 0), (4, 1, 1, 5, 0, 3, 4, 0, 2, 5, 1, 4), strict=True)
    )
]


def render_lines(template, header=None, **extra_fields):
    """Format `template` once per event, below an optional `header` line.

    The fields are `user`, `item`, `ts` (Unix seconds), `time` (a datetime) and `row_number` (from 1). Each of
    `extra_fields` adds a field that cycles through the given values.
    """
    rows = (
        template.format(
            user=user,
            item=item,
            ts=time_ms // 1000,
            time=datetime.fromtimestamp(time_ms / 1000, UTC),
            row_number=index + 1,
            **{name: values[index % len(values)] for name, values in extra_fields.items()},
        )
        for index, (user, item, time_ms) in enumerate(EVENTS)
    )
    return "\n".join([header, *rows] if header else rows) + "\n"


def get_event_tuples(log):
    return log.events.select("user", "item", "ts").rows()


CSV = render_lines("{user},{item},{ts}", "user,item,ts")
