"""A fitted stack: members, then levels of stackers, each with the previous level's predictions as input."""

from collections.abc import Mapping

import msgspec
import numpy as np
import polars as pl

from ripieno.research.ratings.data import IdIndex, Ratings
from ripieno.research.ratings.members.classic import (
    BiasModel,
    ContentModel,
    DemographicModel,
    NeighborhoodModel,
)
from ripieno.research.ratings.members.context import ContextFeatures
from ripieno.research.ratings.members.factorization import FactorizationModel
from ripieno.research.ratings.stackers import Regressor

PREDICTION_BATCH_SIZE = 200_000

MemberModel = BiasModel | NeighborhoodModel | ContentModel | DemographicModel | FactorizationModel
Predictions = dict[str, np.ndarray]
"""Predicted ratings by model name."""


class MemberEnsemble(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Level 0: the members.

    Predictions at every level are clipped to `scale`, the training ratings' range.
    """

    models: dict[str, MemberModel]
    context: ContextFeatures
    scale: tuple[float, float]

    def predict(self, pairs: Ratings) -> Predictions:
        return {name: model.predict(pairs).clip(*self.scale) for name, model in self.models.items()}


class Stacker(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename={"model_type": "kind"}):
    """A meta-model over the previous level's models in `inputs`. It averages one regressor per fold."""

    model_type: str
    inputs: tuple[str, ...]
    reads_context: bool
    regressors: list[Regressor]

    def build_inputs(
        self, previous_level: Mapping[str, np.ndarray], context: np.ndarray | None
    ) -> np.ndarray:
        """Return a matrix of the selected `previous_level` columns, then `context` if `reads_context`."""
        columns = [previous_level[name] for name in self.inputs]
        return np.column_stack([*columns, context] if self.reads_context and context is not None else columns)

    def predict(self, previous_level: Mapping[str, np.ndarray], context: np.ndarray | None) -> np.ndarray:
        inputs = self.build_inputs(previous_level, context)
        return np.mean([regressor.predict(inputs) for regressor in self.regressors], axis=0)


class RatingStack(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A fitted stack. `final` names the stacker in the last level whose predictions are the output."""

    ids: IdIndex
    members: MemberEnsemble
    levels: list[dict[str, Stacker]]
    final: str

    def predict(self, events: pl.DataFrame) -> np.ndarray:
        """Predict the rating of each (`user`, `item`, `ts`) in `events`.

        Unknown ids and null `ts` are valid.
        """
        batch_predictions = [
            self.predict_levels(batch)[-1][self.final] for batch in events.iter_slices(PREDICTION_BATCH_SIZE)
        ]
        return np.concatenate([np.zeros(0), *batch_predictions])

    def predict_levels(self, events: pl.DataFrame) -> list[Predictions]:
        """Return every model's predictions for `events`, by level, starting with the members."""
        pairs = self.ids.encode_ratings(events)
        context, levels = self.members.context.compute_features(pairs), [self.members.predict(pairs)]
        for level in self.levels:
            previous_level, scale = levels[-1], self.members.scale
            levels.append(
                {
                    name: stacker.predict(previous_level, context).clip(*scale)
                    for name, stacker in level.items()
                }
            )
        return levels
