"""The papers' figures, written as PNG files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ripieno.research.extras import import_optional

# Labels can contain user input, in which a dollar sign must not start math mode.
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 110}
FIGURE_SIZE = (7.5, 4.8)
PLOTTED_USER_COUNT = 200
PLOTTED_CLUSTER_COUNT = 5
MARKERS = "osD^vP*X"

IntervalPoint = tuple[float, float, float]
"""(value, interval low, interval high)."""


class PlotWriter:
    """Writes plots to `output_directory`.

    Construct it before a long job, so that a missing library or an invalid directory fails early.
    """

    def __init__(self, output_directory: Path) -> None:
        self._matplotlib = import_optional("matplotlib", "Plotting")
        self._figure_class = import_optional("matplotlib.figure", "Plotting").Figure
        output_directory.mkdir(parents=True, exist_ok=True)
        self.output_directory = output_directory

    def plot_correlations(
        self, name: str, title: str, names: Sequence[str], matrix: Sequence[Sequence[float]]
    ) -> None:
        """Write `{name}.png`, a heat map of the correlation `matrix` between the models in `names`."""
        size_inches = 2.5 + 0.5 * len(names)
        with self._create_axes(name, (size_inches + 1, size_inches), title=title) as axes:
            image = axes.imshow(matrix, cmap="Blues", vmax=1)
            axes.set_xticks(range(len(names)), names, rotation=90)
            axes.set_yticks(range(len(names)), names)
            for (row, column), value in np.ndenumerate(np.array(matrix)):
                color = "white" if image.norm(value) > 0.5 else "black"
                axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=color, size=8)

    def plot_silhouettes(self, score_by_group_count: Mapping[int, float]) -> None:
        """Write `silhouettes.png`: the mean silhouette against the number of demographic groups."""
        with self._create_axes("silhouettes", xlabel="Demographic groups", ylabel="Mean silhouette") as axes:
            axes.plot(list(score_by_group_count), list(score_by_group_count.values()), marker=".")

    def plot_cluster_sizes(self, primary_sizes: Sequence[int], overlap_sizes: Sequence[int]) -> None:
        """Write `sizes.png`: users per cluster, by strongest membership and with overlap."""
        with self._create_axes("sizes", xlabel="Cluster", ylabel="Users") as axes:
            axes.bar(range(len(overlap_sizes)), overlap_sizes, label="With overlap", color="lightsteelblue")
            axes.bar(range(len(primary_sizes)), primary_sizes, label="Strongest membership", width=0.5)
            axes.locator_params(axis="x", integer=True)
            axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)

    def plot_memberships(self, memberships: np.ndarray) -> None:
        """Write `memberships.png`: a sample of the rows and the first columns of `memberships`."""
        sample = memberships[:: max(1, len(memberships) // PLOTTED_USER_COUNT), :PLOTTED_CLUSTER_COUNT]
        with self._create_axes("memberships", xlabel="A sample of users", ylabel="Membership") as axes:
            for cluster, column in enumerate(sample.T):
                axes.plot(column, MARKERS[cluster], markersize=3, label=f"Cluster {cluster}")
            axes.axhline(1 / memberships.shape[1], color="black", linestyle="--", label="Uniform")
            axes.figure.legend(loc="outside right upper", frameon=False)

    def plot_recall_curves(
        self,
        key: str,
        ylabel: str,
        curves: Mapping[str, Mapping[str, IntervalPoint]],
        reference_lines: Mapping[str, IntervalPoint],
    ) -> None:
        """Write `recall.png`: a metric against one setting, with confidence intervals.

        Args:
            key: Name of the setting on the x axis.
            ylabel: Name of the metric.
            curves: By model label, the point for each value of the setting.
            reference_lines: By label, the models that ignore the setting, drawn as horizontal lines.
        """
        ticks = list(dict.fromkeys(tick for curve in curves.values() for tick in curve))
        is_numeric = all(tick.replace(".", "", 1).isdecimal() for tick in ticks)
        tick_positions = {
            tick: float(tick) if is_numeric else float(tick_index) for tick_index, tick in enumerate(ticks)
        }
        size = FIGURE_SIZE[0], FIGURE_SIZE[1] + 0.2 * len(curves)
        with self._create_axes("recall", size, xlabel=key, ylabel=ylabel) as axes:
            for series_index, (label, curve) in enumerate(curves.items()):
                x_values, value, low, high = np.array(
                    sorted((tick_positions[tick], *point) for tick, point in curve.items())
                ).T
                style = MARKERS[series_index % len(MARKERS)] + ("-" if is_numeric else "")
                axes.errorbar(x_values, value, [value - low, high - value], fmt=style, capsize=2, label=label)
            for series_index, (label, (value, low, high)) in enumerate(reference_lines.items(), len(curves)):
                axes.axhline(value, color=f"C{series_index}", linestyle="--", label=label)
                axes.axhspan(low, high, color=f"C{series_index}", alpha=0.1, linewidth=0)
            axes.set_xticks(list(tick_positions.values()), ticks, rotation=0 if is_numeric else 20)
            axes.figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)

    @contextmanager
    def _create_axes(
        self, name: str, size: tuple[float, float] = FIGURE_SIZE, **labels: str
    ) -> Iterator[Any]:
        """Yield the axes of a new figure of `size` inches, and save it as `{name}.png` on exit."""
        with self._matplotlib.rc_context(STYLE):
            figure = self._figure_class(size, layout="constrained")
            yield figure.add_subplot(**labels)
            figure.savefig(self.output_directory / f"{name}.png")
