"""Attribution statistics per arm. An arm is one variant of one placement."""

from msgspec import Struct, field


class ArmTotals(Struct, array_like=True):
    """The attribution totals of one user in one arm, or a sum of such totals."""

    impression_count: int = 0
    click_count: int = 0
    """The number of impressions with at least one attributed positive interaction."""
    value: float = 0.0
    event_counts: dict[str, int] = {}
    """The number of attributed events, by event type."""

    def add(self, other: "ArmTotals") -> None:
        """Add `other` to these totals, field by field."""
        self.impression_count += other.impression_count
        self.click_count += other.click_count
        self.value += other.value
        for event_type, count in other.event_counts.items():
            self.event_counts[event_type] = self.event_counts.get(event_type, 0) + count

    def rename_type(self, source_type: str, target_type: str) -> None:
        """Add the count of `source_type`, if any, to that of `target_type`, and delete it."""
        if count := self.event_counts.pop(source_type, 0):
            self.event_counts[target_type] = self.event_counts.get(target_type, 0) + count

    def add_product(self, a: "ArmTotals", b: "ArmTotals", multiplier: int) -> None:
        """Add `multiplier * a * b` to these totals, field by field."""
        self.impression_count += multiplier * a.impression_count * b.impression_count
        self.click_count += multiplier * a.click_count * b.click_count
        self.value += multiplier * a.value * b.value
        for event_type, count in b.event_counts.items():
            self.event_counts[event_type] = (
                self.event_counts.get(event_type, 0) + multiplier * a.event_counts.get(event_type, 0) * count
            )


class Arm(Struct, array_like=True):
    """Sums over an arm's users, which are sufficient statistics for its rates and confidence intervals."""

    placement: str | None
    variant: str | None
    last_impression_time: int = 0
    user_count: int = 0
    sums: ArmTotals = field(default_factory=ArmTotals)
    squared_sums: ArmTotals = field(default_factory=ArmTotals)
    impression_click_product_sum: int = 0
    evicted_count: int = 0
    """The number of impressions evicted by a capacity limit before their attribution window ended."""

    def add_user(self, totals: ArmTotals) -> None:
        """Add a user with `totals` to the sums."""
        self.user_count += 1
        self.sums.add(totals)
        self.squared_sums.add_product(totals, totals, 1)
        self.impression_click_product_sum += totals.impression_count * totals.click_count

    def merge_user_types(self, totals: ArmTotals, source_type: str, target_type: str) -> None:
        """Count the events of `source_type` in one user's `totals` as `target_type`, in place.

        This adds the cross term of the user's squared count. Call `merge_types` after the last user.
        """
        counts, squares = totals.event_counts, self.squared_sums.event_counts
        if product := counts.get(source_type, 0) * counts.get(target_type, 0):
            squares[target_type] += 2 * product
        totals.rename_type(source_type, target_type)

    def merge_types(self, source_type: str, target_type: str) -> None:
        """Move the sums of `source_type` to `target_type`."""
        self.sums.rename_type(source_type, target_type)
        self.squared_sums.rename_type(source_type, target_type)

    def merge_users(self, target: ArmTotals, other: ArmTotals) -> None:
        """Count the already added users `target` and `other` as one, and add `other` to `target` in place."""
        self.user_count -= 1
        self.squared_sums.add_product(target, other, 2)
        self.impression_click_product_sum += (
            target.impression_count * other.click_count + other.impression_count * target.click_count
        )
        target.add(other)
