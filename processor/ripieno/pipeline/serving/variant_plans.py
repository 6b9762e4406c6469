"""Plans for many users under one placement, for the recommendation topic and for exports."""

from ripieno.pipeline.planning.planner import Plan, PlanKey, Planner
from ripieno.settings.placements import Placement


class VariantPlans:
    """The plan for `key` in each variant of `placement`. They are valid until the next call to `planner`."""

    def __init__(self, planner: Planner, placement: Placement | None, key: PlanKey) -> None:
        self._placement_name, self._placement = key.placement, placement
        variants = [*placement.variants] if placement and placement.variants else [None]
        plans = planner.get_plans(placement, [key._replace(variant=variant) for variant in variants])
        self.plans = dict(zip(variants, plans, strict=True))
        self.max_length = max(plan.length for plan in plans)

    def get_user_plan(self, user: str) -> Plan:
        """Return the plan of the variant that `user` is assigned to."""
        name, placement = self._placement_name, self._placement
        return self.plans[placement.assign_variant(name, user) if name and placement else None]
