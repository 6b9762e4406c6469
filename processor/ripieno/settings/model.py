"""The model's hyperparameters, the registry of built-in members, and the presets."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from ripieno.errors import UserError
from ripieno.settings.section import Section

MAX_NODES = 64

MEMBERS = {
    "nodes": "ripieno.models.members.node_ensemble:NodeEnsemble",
    "transitions": "ripieno.models.members.transition_model:TransitionModel",
    "item_neighbours": "ripieno.models.members.item_knn_model:ItemKnnModel",
    "user_neighbours": "ripieno.models.members.user_knn_model:UserKnnModel",
    "trending": "ripieno.models.members.popularity_model:PopularityModel",
    "sequence": "ripieno.models.members.sequence_model:SequenceModel",
    "taste": "ripieno.models.members.long_term_preference_model:LongTermPreferenceModel",
    "together": "ripieno.models.members.basket_model:BasketModel",
    "repeats": "ripieno.models.members.repeat_model:RepeatModel",
    "types": "ripieno.models.members.event_type_model:EventTypeModel",
    "content": "ripieno.models.members.metadata.category_model:CategoryModel",
    "words": "ripieno.models.members.metadata.title_tf_idf_model:TitleTfIdfModel",
    "embeddings": "ripieno.models.members.metadata.embedding_model:EmbeddingModel",
    "demographics": "ripieno.models.members.metadata.demographic_model:DemographicModel",
}
"""Class paths of the built-in members by name, in execution order."""
DEFAULT_MEMBERS = tuple(name for name in MEMBERS if name != "user_neighbours")

# No module name may start with two underscores, because importing `__main__` would execute a program.
_CLASS_PATH_PATTERN = re.compile(r"((?!__)[^\W\d]\w*\.)*(?!__)[^\W\d]\w*:[^\W\d]\w*")


def _validate_member_name(name: str) -> str:
    if name not in MEMBERS and not _CLASS_PATH_PATTERN.fullmatch(name):
        raise ValueError(f"must be one of {', '.join(MEMBERS)}, or package.module:Class")
    return name


class ModelSettings(Section):
    """Hyperparameters. The stored state depends on them, so only `members` can change after the start."""

    learner: Literal["sequence", "taste", "isgd"] = "sequence"
    """Learning algorithm of each node."""
    routing: Literal["clusters", "random", "user-bagging", "instance-bagging"] = "clusters"
    """How events are routed to nodes: by the user's clusters, to random nodes per user, or by user or
    instance bagging."""
    nodes: int = Field(4, ge=1, le=MAX_NODES)
    """Number of local models, which is also the number of clusters."""
    overlap: float = Field(0.5, gt=0, le=1)
    """Threshold of `overlap_rule`."""
    overlap_rule: Literal["top", "uniform"] = "top"
    """With `top`, a user is assigned to the best `overlap` fraction of the nodes. With `uniform`, to every
    node where their membership exceeds `overlap / nodes`."""
    memberships: Path | None = None
    """File of fixed memberships from `ripieno cluster`. Results are then labelled hindsight."""
    inertia: float = Field(0.0, ge=0, lt=1)
    """Weight of a user's previous memberships in the update at each event."""
    catch_up: int = Field(0, ge=0, le=100)
    """Number of a user's earlier events that a node learns when the user is assigned to it."""
    factors: int = Field(32, ge=2, le=1024)
    """Dimension of a node's embeddings. The `sequence` member uses twice this dimension."""
    iterations: int = Field(2, ge=1, le=100)
    """Gradient steps (training examples) per event. The sequence learner uses all but one to replay earlier
    events, and takes fewer as the stream grows. The `sequence` member takes four more."""
    learning_rate: float = Field(0.65, gt=0, le=10)
    """Gradient step size."""
    regularization: float = Field(0.05, ge=0, le=10)
    """Weight decay applied to the embeddings at each step."""
    shortlist: int | None = Field(1024, ge=128, le=10_000_000)
    """Number of items that a node scores, chosen from its users' recent interactions. With `none`, nodes
    score every item."""
    votes: int = Field(32, ge=0, le=100)
    """Number of top items that a node votes for. 0 means all items, and works only in a single process."""
    members: tuple[Annotated[str, AfterValidator(_validate_member_name)], ...] = Field(
        DEFAULT_MEMBERS, max_length=64
    )
    """Members of the stack: built-in names, or `package.module:Class` for a custom member."""
    candidates: int = Field(96, ge=32, le=1024, multiple_of=32)
    """Number of candidates that pre-ranking passes to the stackers. It is raised for a longer list, and to
    128 or more with repeats."""
    ranking: Literal["votes", "screen", "level-1", "level-2"] = "level-2"
    """Last ranking step: the nodes' `votes` as in the thesis, pre-ranking (`screen`), or a stacker level."""
    train_every: int = Field(1, ge=1, le=1000)
    """Initial interval, in events, between training examples for the stackers. It grows with the stream.
    Every ranker must rank these events."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seed of all random number generators."""

    def with_stored_defaults(self, stored_values: Mapping[str, Any]) -> "ModelSettings":
        """Return a copy in which each setting that the user did not give has its value in `stored_values`.

        Those settings remain unset in `model_fields_set`. `memberships` is never copied: the stored state
        identifies a file, which may not exist on this machine.
        """
        unset_names = type(self).model_fields.keys() - self.model_fields_set - {"memberships"}
        inherited_values = {name: stored_values[name] for name in unset_names & stored_values.keys()}
        validated = self.model_validate(dict(self) | inherited_values)
        return self.model_construct(_fields_set=set(self.model_fields_set), **dict(validated))

    def with_members(self, members: Iterable[str]) -> "ModelSettings":
        """Return a copy with `members`. Raise `UserError` for a malformed name, or more than 64 names."""
        try:
            return self.model_validate(dict(self) | {"members": tuple(members)})
        except ValidationError as error:
            raise UserError(f"members: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None


_THESIS_SETTINGS = {
    "learner": "isgd",
    "factors": 160,
    "iterations": 8,
    "learning_rate": 0.1,
    "regularization": 0.4,
    "shortlist": None,
    "votes": 20,
    "members": ("nodes",),
    "ranking": "votes",
    "nodes": 8,
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "isgd": _THESIS_SETTINGS | {"routing": "random", "nodes": 1},
    "instance-bagging": _THESIS_SETTINGS | {"routing": "instance-bagging"},
    "user-bagging": _THESIS_SETTINGS | {"routing": "user-bagging"},
    "cluster-bagging": _THESIS_SETTINGS
    | {"routing": "clusters", "overlap": 0.5, "catch_up": 10, "inertia": 0.9},
}
"""The `model` values of each preset, by name."""


def infer_preset(model: ModelSettings) -> str:
    """Return the name of the preset that has the learner, routing and ranking of `model`, or "default"."""
    for name, values in PRESETS.items():
        if all(values.get(key) == getattr(model, key) for key in ("learner", "routing", "ranking")):
            return name
    return "default"
