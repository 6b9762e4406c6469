"""Training of a stack. Stackers are trained and selected on out-of-fold predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from msgspec.structs import replace

from ripieno.errors import UserError
from ripieno.research.memory import require_memory
from ripieno.research.ratings.config import MAX_LEVELS, MEMBERS, StackConfig
from ripieno.research.ratings.data import IdIndex, Ratings, SideFeatures, build_category_matrix
from ripieno.research.ratings.members.classic import (
    BiasModel,
    ContentModel,
    DemographicModel,
    NeighborhoodModel,
)
from ripieno.research.ratings.members.context import ContextFeatures
from ripieno.research.ratings.members.demographics import build_user_features, group_users
from ripieno.research.ratings.members.factorization import BYTES_PER_ID, FactorizationModel
from ripieno.research.ratings.metrics import compute_correlations, compute_rmse
from ripieno.research.ratings.stack import MemberEnsemble, MemberModel, Predictions, RatingStack, Stacker
from ripieno.research.ratings.stackers import Regressor, fit_linear

MIN_RATINGS = 50
BYTES_PER_RATING = 1500
STACKER_FOLDS = 3
SUBSET_SIZE = 4
# These are cheap, so they are also fitted on all models of the previous level, not only on the subset.
LOW_COST_MODEL_TYPES = ("mean", "linear")

ProgressCallback = Callable[[], None]
"""Called after each fold of members and after each stacker is fitted."""


@dataclass(frozen=True)
class TrainingData:
    """Encoded ratings and side features, and the names of the members to fit on them."""

    ids: IdIndex
    ratings: Ratings
    side_features: SideFeatures
    member_names: tuple[str, ...]
    silhouettes: dict[int, float]
    config: StackConfig

    @property
    def has_timestamps(self) -> bool:
        return self.config.timestamps and bool(np.ptp(self.ratings.seconds) > 0)

    def fit_members(self, ratings: Ratings) -> MemberEnsemble:
        """Fit the members and the context features on `ratings`: all training ratings, or a fold's."""
        plain, side_features = self.config.plain, self.side_features
        fit_functions: dict[str, Callable[[], MemberModel]] = {
            "ubcf": lambda: NeighborhoodModel.fit(ratings, plain, is_user_based=True),
            "ibcf": lambda: NeighborhoodModel.fit(ratings, plain, is_user_based=False),
            "pop": lambda: BiasModel.fit(ratings, plain),
            "content": lambda: ContentModel.fit(ratings, side_features, plain),
            "pam": lambda: DemographicModel.fit(ratings, side_features, plain),
            "bmf": lambda: FactorizationModel.fit(ratings, side_features, self.config.seed),
        }
        models = {name: fit_functions[name]() for name in self.member_names}
        reference = models.get("bmf") or fit_functions["pop"]()
        context = ContextFeatures.fit(ratings, reference.predict(ratings), self.has_timestamps)
        return MemberEnsemble(
            models, context, (float(self.ratings.value.min()), float(self.ratings.value.max()))
        )


def prepare_training_data(
    events: pl.DataFrame, items: pl.DataFrame | None, users: pl.DataFrame | None, config: StackConfig
) -> TrainingData:
    """Encode the ratings in `events` and the optional side tables `items` and `users`.

    Raises `UserError` if ratings or memory are insufficient, or a member in `config` lacks its side data.
    """
    if len(events) < max(MIN_RATINGS, config.folds):
        raise UserError(
            f"A stack needs at least {max(MIN_RATINGS, config.folds)} training ratings; got {len(events)}."
        )
    ids = IdIndex.from_frames(events, items, users)
    require_memory(sum(ids.shape) * BYTES_PER_ID + len(events) * BYTES_PER_RATING, "This stack")
    categories = build_category_matrix(items, ids)
    missing_requirements = {}
    if not categories.size:
        missing_requirements["content"] = "items with categories. Pass them with --items"
    if users is None or users.width == 1 or users.is_empty():
        missing_requirements["pam"], users = "users with attributes. Pass them with --users", None
    for name in config.members:
        if name in missing_requirements:
            raise UserError(f"The member {name} needs {missing_requirements[name]}.")
    member_names = tuple(
        name for name in MEMBERS if name in (config.members or MEMBERS) and name not in missing_requirements
    )
    user_features, groups, silhouettes = np.zeros((ids.shape[0], 0)), None, {}
    if users is not None:
        rows, attributes = ids.lookup_rows(users["user"]), users.drop("user")
        attribute_features = build_user_features(attributes)
        user_features = np.zeros((ids.shape[0], attribute_features.shape[1]))
        user_features[rows] = attribute_features
        if "pam" in member_names:
            grouping = group_users(attributes, config.seed)
            # Users with no attributes form one more group.
            groups, silhouettes = np.full(ids.shape[0], grouping.labels.max() + 1), grouping.silhouettes
            groups[rows] = grouping.labels
    return TrainingData(
        ids,
        ids.encode_ratings(events),
        SideFeatures(categories, user_features, groups),
        member_names,
        silhouettes,
        config,
    )


def fit_stack(
    training_data: TrainingData, on_progress: ProgressCallback = lambda: None
) -> tuple[RatingStack, list[Predictions]]:
    """Fit a stack, and return it with each level's out-of-fold predictions of the training ratings."""
    config, target = training_data.config, training_data.ratings.value
    member_predictions, context = _predict_members_out_of_fold(training_data, on_progress)
    members = training_data.fit_members(training_data.ratings)
    levels: list[dict[str, Stacker]] = []
    predictions = [member_predictions]
    while not levels or _should_add_level(config, predictions):
        previous_level, level, level_predictions = predictions[-1], {}, {}
        stackers = _create_level_stackers(config, previous_level, target, is_first_level=not levels)
        for number, stacker in enumerate(stackers, 1):
            name = f"{len(levels) + 1}.{number}"
            level[name], out_of_fold = _fit_stacker(
                stacker, stacker.build_inputs(previous_level, context), target, config.seed
            )
            level_predictions[name] = out_of_fold.clip(*members.scale)
            on_progress()
        levels.append(level)
        predictions.append(level_predictions)
    final_name = min(levels[-1], key=lambda name: compute_rmse(predictions[-1][name], target))
    return RatingStack(training_data.ids, members, levels, final_name), predictions


def select_subset(predictions: Predictions, target: np.ndarray) -> tuple[str, ...]:
    """Return up to `SUBSET_SIZE` names from `predictions`, by greedy forward selection.

    Each step adds the model that minimizes the RMSE of a linear blend against `target`, which rewards both
    accuracy and errors that are uncorrelated with those of the selected models.
    """

    def compute_blend_rmse(name: str) -> float:
        inputs = np.column_stack([predictions[input_name] for input_name in (*selected, name)])
        return compute_rmse(fit_linear(inputs, target).predict(inputs), target)

    selected: list[str] = []
    while len(selected) < min(SUBSET_SIZE, len(predictions)):
        selected.append(min((name for name in predictions if name not in selected), key=compute_blend_rmse))
    return tuple(selected)


def _predict_members_out_of_fold(
    training_data: TrainingData, on_progress: ProgressCallback
) -> tuple[Predictions, np.ndarray]:
    """Return the members' out-of-fold predictions and context features, in the order of the ratings."""
    ratings, config = training_data.ratings, training_data.config
    predictions = {name: np.empty(len(ratings)) for name in training_data.member_names}
    row_indices, contexts = [], []
    for is_held_out in _iter_fold_masks(len(ratings), config.folds, config.seed):
        members = training_data.fit_members(ratings[~is_held_out])
        for name, predicted in members.predict(ratings[is_held_out]).items():
            predictions[name][is_held_out] = predicted
        row_indices.append(np.flatnonzero(is_held_out))
        contexts.append(members.context.compute_features(ratings[is_held_out]))
        on_progress()
    return predictions, np.vstack(contexts)[np.argsort(np.concatenate(row_indices))]


def _create_level_stackers(
    config: StackConfig, previous_level: Predictions, target: np.ndarray, is_first_level: bool
) -> list[Stacker]:
    """Return the unfitted stackers of the next level. Only the first level gets context features."""
    subset = select_subset(previous_level, target)
    stacker_specs = [(model_type, subset) for model_type in config.stackers]
    if len(subset) < len(previous_level):
        stacker_specs += [
            (model_type, tuple(previous_level))
            for model_type in config.stackers
            if model_type in LOW_COST_MODEL_TYPES
        ]
    return [
        Stacker(model_type, inputs, is_first_level and model_type != "mean", [])
        for model_type, inputs in stacker_specs
    ]


def _fit_stacker(
    stacker: Stacker, inputs: np.ndarray, target: np.ndarray, seed: int
) -> tuple[Stacker, np.ndarray]:
    """Fit one regressor per fold, and return the fitted `stacker` and its out-of-fold predictions."""
    regressors, predicted = [], np.empty(len(target))
    for fold, is_held_out in enumerate(_iter_fold_masks(len(target), STACKER_FOLDS, seed)):
        regressors.append(
            Regressor.fit(stacker.model_type, inputs[~is_held_out], target[~is_held_out], seed + fold)
        )
        predicted[is_held_out] = regressors[-1].predict(inputs[is_held_out])
    return replace(stacker, regressors=regressors), predicted


def _should_add_level(config: StackConfig, predictions: list[Predictions]) -> bool:
    level_count = len(predictions) - 1
    if config.levels is not None:
        return level_count < config.levels
    return level_count < MAX_LEVELS and compute_correlations(predictions[-1]).min() <= config.threshold


def _iter_fold_masks(row_count: int, fold_count: int, seed: int) -> Iterator[np.ndarray]:
    folds = np.random.default_rng(seed).permutation(row_count) % fold_count
    return (folds == fold for fold in range(fold_count))
