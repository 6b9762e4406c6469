"""A/B test statistics, checked on simulations with known click rates."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from ripieno import Recommender
from ripieno.checks.logs import START_MS
from ripieno.pipeline.attribution.intervals import RatioEstimator, compute_boundary
from ripieno.pipeline.attribution.report import build_placement_report, iter_differences
from ripieno.pipeline.blocks.arms import Arm, ArmTotals

RUN_COUNT, INTERIM_ANALYSIS_COUNT = 200, 40


def test_counts_are_exact_and_true_lift_is_detected():
    click_rates, rng = {"ours": 0.2, "theirs": 0.1}, np.random.default_rng(0)
    recommender = Recommender(
        settings={"model.nodes": 1, "placements.home.variants": {"theirs": {}, "ours": {}}}
    )
    variants = {user: recommender.recommend(user, placement="home")["variant"] for user in range(1000)}
    expected_totals = defaultdict(lambda: defaultdict(Counter))
    for index, user in enumerate(rng.integers(1000, size=6000).tolist()):
        items = rng.choice(200, 5, replace=False).tolist()
        ts = START_MS + 1000 * index
        user_totals = expected_totals[variants[user]][user]
        recommender.shown(user, items, ts, "home", variants[user])
        user_totals["lists"] += 1
        recommender.learn(user, "found by search", ts + 1, "purchase", value=99)
        if rng.random() < click_rates[variants[user]]:
            recommender.learn(user, items[0], ts + 2, "view")
            user_totals["clicked"] += 1
            if rng.random() < 0.5:
                price = int(rng.integers(40)) / 4
                recommender.learn(user, items[0], ts + 3, "purchase", value=price)
                user_totals.update(purchase=1, value=price)

    rows = {row["variant"]: row for row in recommender.summary()["placements"]}
    for variant, row in rows.items():
        impressions, clicks, purchases, value = np.array(
            [
                [user_totals[key] for key in ("lists", "clicked", "purchase", "value")]
                for user_totals in expected_totals[variant].values()
            ]
        ).T
        assert (row["users"], row["lists"]) == (len(impressions), impressions.sum())
        assert row["value"] == value.sum()
        assert row["events"] == {"purchase": purchases.sum(), "view": clicks.sum()}
        assert row["click_rate"] == pytest.approx(clicks.sum() / impressions.sum())
        assert row["intervals"]["click_rate"][0] < click_rates[variant] < row["intervals"]["click_rate"][1]
        margin = compute_boundary(row["lists"], 0.05) * value.std(ddof=1) / np.sqrt(len(value))
        assert row["intervals"]["value_per_user"] == pytest.approx(
            [value.mean() - margin, value.mean() + margin]
        )
    assert (rows["theirs"]["against"], rows["ours"]["against"]) == (None, "theirs")
    assert {difference["verdict"] for _, _, difference in iter_differences(rows["ours"])} == {"higher"}
    low, high = rows["ours"]["differences"]["click_rate"]["interval"]
    assert low < 0.1 < high


def build_arm(variant, impressions, clicks, value):
    """Return the `Arm` that `AttributionState` would hold for these arrays of per-user totals."""
    sums, squares = (
        ArmTotals(
            *(float((column**power).sum()) for column in (impressions, clicks, value)),
            {"view": float((clicks**power).sum())},
        )
        for power in (1, 2)
    )
    return Arm("home", variant, 0, np.count_nonzero(impressions), sums, squares, float(impressions @ clicks))


def simulate_false_positives(rng, user_count, traffic_shares, click_rate):
    """Simulate an A/A test, and return whether each of two methods ever reports a difference.

    The methods are the confidence sequence and a naive 95% interval over impressions. Activity and click
    probability vary widely between users, and values are heavy-tailed.
    """
    activity = rng.lognormal(0, 1, user_count)
    click_probabilities = rng.beta(1, 1 / click_rate - 1, user_count)
    variants = rng.choice(len(traffic_shares), user_count, p=traffic_shares)
    totals, has_sequential_false_positive, has_naive_false_positive = np.zeros((3, user_count)), False, False
    for analysis_index in range(INTERIM_ANALYSIS_COUNT):
        impressions = rng.poisson(activity * 20 * 1.15**analysis_index / user_count)
        clicks = rng.binomial(impressions, click_probabilities)
        totals += (
            impressions,
            clicks,
            clicks * rng.lognormal(2, 1.2, user_count) * (rng.random(user_count) < 0.3),
        )
        arms = [build_arm(str(index), *totals[:, variants == index]) for index in range(len(traffic_shares))]
        if all(variant_arm.user_count > 1 for variant_arm in arms):
            has_sequential_false_positive |= any(
                difference["verdict"]
                for row in build_placement_report(arms, {})
                for _, _, difference in iter_differences(row)
            )
            a, b = (
                RatioEstimator.from_mean(
                    variant_arm.sums.impression_count,
                    variant_arm.sums.click_count,
                    variant_arm.sums.click_count,
                )
                for variant_arm in arms[:2]
            )
            has_naive_false_positive |= abs(a.estimate - b.estimate) > 1.96 * np.sqrt(
                a.compute_variance() + b.compute_variance()
            )
    return has_sequential_false_positive, has_naive_false_positive


@pytest.mark.parametrize(
    ("user_count", "traffic_shares", "click_rate"),
    [(2000, (0.5, 0.5), 0.1), (150, (0.5, 0.5), 0.3), (2000, (0.9, 0.05, 0.05), 0.01)],
    ids=["many users", "few returning users", "small variants and rare clicks"],
)
def test_false_positive_rate_is_bounded_under_repeated_analysis(user_count, traffic_shares, click_rate):
    rng = np.random.default_rng(1)
    sequential_error_rate, naive_error_rate = np.mean(
        [simulate_false_positives(rng, user_count, traffic_shares, click_rate) for _ in range(RUN_COUNT)],
        axis=0,
    )
    print(f"false positive rate: sequential {sequential_error_rate:.1%}, naive {naive_error_rate:.1%}")
    assert sequential_error_rate <= 0.05 < naive_error_rate
