"""Confidence sequences: intervals that are valid at all times simultaneously, allowing optional stopping.

They are asymptotic, with Robbins' normal mixture as the boundary, as in Waudby-Smith et al., "Time-uniform
central limit theory and asymptotic confidence sequences". Standard errors are clustered by user.
"""

import math
from typing import NamedTuple

ALPHA = 0.05
MIN_USERS = 30
"""Minimum user count for an interval. With fewer users, the variance estimate is unreliable."""

_TUNING_IMPRESSION_COUNT = 5000
"""Impression count near which the boundary is tightest. It affects interval width, but not validity."""

Interval = list[float] | None
"""`[low, high]`, or None if no interval can be estimated."""


class RatioEstimator(NamedTuple):
    """Sums and product sums over users, for the estimate Σy / Σx. For a mean, each user's x is 1."""

    user_count: int
    x: float
    y: float
    xx: float
    xy: float
    yy: float

    @classmethod
    def from_mean(cls, user_count: int, total: float, sum_of_squares: float) -> "RatioEstimator":
        """Return the estimator of a per-user mean, from the `total` and `sum_of_squares` of y."""
        return cls(user_count, user_count, total, user_count, total, sum_of_squares)

    @property
    def estimate(self) -> float:
        return self.y / self.x

    def compute_residual_variance(self) -> float:
        """Return the sample variance of the per-user residual y - estimate · x. Needs at least 2 users."""
        rate = self.estimate
        return max(self.yy - 2 * rate * self.xy + rate**2 * self.xx, 0) / (self.user_count - 1)

    def compute_variance(self, min_residual_variance: float = 0) -> float:
        """Return the delta-method variance of `estimate`.

        `min_residual_variance` is a lower bound on the residual variance that it uses.
        """
        return max(self.compute_residual_variance(), min_residual_variance) * self.user_count / self.x**2


def compute_boundary(impression_count: int, alpha: float) -> float:
    """Return the interval half-width, in standard errors, at significance level `alpha` in (0, 1).

    Its minimum is 3.04 for an `alpha` of 0.05, against 1.96 for a fixed-sample test. Time is measured by
    `impression_count` (at least 1), not by users, since returning users also add evidence.
    """
    log_alpha_term = -2 * math.log(alpha)
    scaled_time = impression_count * (log_alpha_term + math.log1p(log_alpha_term)) / _TUNING_IMPRESSION_COUNT
    return math.sqrt((1 + 1 / scaled_time) * (log_alpha_term + math.log1p(scaled_time)))


def compute_interval(ratio: RatioEstimator, impression_count: int) -> Interval:
    """Return the interval of `ratio` at level `ALPHA`, or None with too few users or zero variance."""
    return (
        _build_interval(ratio.estimate, ratio.compute_variance(), impression_count, ALPHA)
        if ratio.user_count >= MIN_USERS
        else None
    )


def compute_difference_interval(
    ratio: RatioEstimator, control: RatioEstimator, impression_count: int, alpha: float
) -> Interval:
    """Return the interval of `ratio` minus `control`, or None with too few users or zero variance.

    The pooled residual variance is a lower bound for each arm's. Otherwise a small arm without clicks would
    have zero variance.

    Args:
        ratio: Estimator of the treatment arm.
        control: Estimator of the control arm.
        impression_count: Impressions of both arms together.
        alpha: Significance level, in (0, 1).
    """
    if min(ratio.user_count, control.user_count) < MIN_USERS:
        return None
    pooled = RatioEstimator._make(a + b for a, b in zip(ratio, control, strict=True))
    pooled_variance = pooled.compute_residual_variance()
    variance = ratio.compute_variance(pooled_variance) + control.compute_variance(pooled_variance)
    return _build_interval(ratio.estimate - control.estimate, variance, impression_count, alpha)


def _build_interval(estimate: float, variance: float, impression_count: int, alpha: float) -> Interval:
    """Return `estimate` ± the margin, or None if `variance` is zero within rounding error."""
    margin = compute_boundary(impression_count, alpha) * math.sqrt(variance)
    return [estimate - margin, estimate + margin] if margin > 1e-6 * abs(estimate) + 1e-9 else None
