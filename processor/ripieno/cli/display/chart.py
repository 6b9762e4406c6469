"""A terminal line chart drawn with Unicode Braille characters."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from rich.console import Console, ConsoleOptions
from rich.text import Text

_BRAILLE_BASE = 0x2800
_BRAILLE_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
"""The bit of each dot in a Braille character, by row and column."""
_AXIS_WIDTH = len("0.00 ┤")
_SCALE_STEP = 0.05
"""The top of the y axis is rounded up to a multiple of this."""


@dataclass(frozen=True)
class Chart:
    """A Rich renderable that plots rates against `event_counts`, `height` rows high and at full width.

    `series` maps a Rich style to one value per event count. Later series are drawn on top.
    """

    event_counts: Sequence[float]
    series: Mapping[str, Sequence[float]]
    height: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = max(options.max_width - _AXIS_WIDTH, 1)
        # Average the points into buckets about two characters wide, since finer detail is only noise.
        bucket_size = ceil(len(self.event_counts) / max(width // 2, 2))
        buckets = [
            slice(start, start + bucket_size) for start in range(0, len(self.event_counts), bucket_size)
        ]
        event_counts = [self.event_counts[bucket][-1] for bucket in buckets]
        series = {
            style: [fmean(values[bucket]) for bucket in buckets] for style, values in self.series.items()
        }
        y_max = max(ceil(max(map(max, series.values())) / _SCALE_STEP), 1) * _SCALE_STEP
        cells: dict[tuple[int, int], tuple[int, str]] = {}
        for style, values in series.items():
            previous_y = None
            for x, value in _iter_interpolated_points(event_counts, values, 2 * width):
                y = round((1 - value / y_max) * (4 * self.height - 1))
                # Fill the vertical gap to the previous column, so that a steep line is continuous.
                gap = () if previous_y is None else range(min(y, previous_y) + 1, max(y, previous_y))
                for dot_y in {y, *gap}:
                    cell = dot_y // 4, x // 2
                    cells[cell] = cells.get(cell, (0, ""))[0] | _BRAILLE_DOT_BITS[dot_y % 4][x % 2], style
                previous_y = y
        labels = {0: f"{y_max:.2f} ┤", self.height - 1: "0.00 ┤"}
        for row in range(self.height):
            line = Text.assemble((labels.get(row, "│").rjust(_AXIS_WIDTH), "dim"), no_wrap=True)
            for column in range(width):
                dots, style = cells.get((row, column), (0, ""))
                line.append(chr(_BRAILLE_BASE + dots) if dots else " ", style)
            yield line
        yield Text(
            "0".rjust(_AXIS_WIDTH) + f"{self.event_counts[-1]:,.0f} events".rjust(width), "dim", no_wrap=True
        )


def _iter_interpolated_points(
    event_counts: Sequence[float], values: Sequence[float], column_count: int
) -> Iterator[tuple[int, float]]:
    """Yield (column, value) by linear interpolation, skipping the columns up to the first event count."""
    for x in range(column_count):
        event_count = event_counts[-1] * x / (column_count - 1)
        if index := min(bisect_left(event_counts, event_count), len(values) - 1):
            fraction = (event_count - event_counts[index - 1]) / (
                event_counts[index] - event_counts[index - 1]
            )
            yield x, values[index - 1] + fraction * (values[index] - values[index - 1])
