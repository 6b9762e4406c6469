"""A model together with its capacities and its metadata, as one unit that is snapshotted and restored."""

import logging
from typing import Generic, TypeVar

import msgspec
import numpy as np

from ripieno.compute.simd import LANES
from ripieno.compute.state import Arrays, InvalidStateError, State, check_range, compute_capacity
from ripieno.compute.user_hooks import UserHooks
from ripieno.pipeline.blocks.entries import Part
from ripieno.pipeline.blocks.parts import IdsAssigned, ItemsDropped, UsersDeleted, UsersMerged

Model = TypeVar("Model", bound=State)
Metadata = TypeVar("Metadata")


class Stateful(Generic[Model, Metadata]):
    """Holds `model` and `metadata`: a `msgspec.Struct` of the non-array state, such as ids, or None."""

    def __init__(self, model: Model, metadata: Metadata) -> None:
        self.model, self.metadata = model, metadata
        self.capacities = compute_capacity(0), compute_capacity(0)
        """The number of rows in per-user arrays, and in per-item arrays."""
        model.reserve(*self.capacities)
        self._user_hooks: tuple[Model, UserHooks] | None = None

    def snapshot(self) -> dict[str, np.ndarray]:
        """See `Stage.snapshot`."""
        metadata = np.frombuffer(msgspec.msgpack.encode(self.metadata), np.uint8)
        return {"metadata": metadata, "rows": np.array(self.capacities), **self.model.snapshot("model.")}

    def restore(self, arrays: Arrays) -> None:
        """Load the snapshot `arrays` into this new object. Raise `InvalidStateError` on a mismatch."""
        self.metadata = msgspec.msgpack.decode(arrays["metadata"].data, type=type(self.metadata))
        user_capacity, item_capacity = arrays["rows"].tolist()
        max_capacity = max(len(array) for array in arrays.values() if np.ndim(array))
        for capacity, min_capacity in zip((user_capacity, item_capacity), self.capacities, strict=True):
            check_range(
                min_capacity <= capacity <= max_capacity and capacity % LANES == 0,
                "the user or item capacity",
                f"a multiple of {LANES} from {min_capacity} to {max_capacity}",
                capacity,
            )
        self.capacities = user_capacity, item_capacity
        self._restore_model(arrays)
        self._reject_unknown_arrays(arrays)

    def apply_update(self, part: Part) -> None:
        """Apply `part` if it concerns every model: new ids, merged or deleted users, or dropped items."""
        match part:
            case IdsAssigned():
                self.reserve(part.user_row_count, part.item_row_count)
            case UsersMerged():
                self._get_user_hooks().merge_users(part.user, part.visitor)
            case UsersDeleted():
                self._get_user_hooks().forget_users(part.users)
            case ItemsDropped():
                self.model.drop_items(np.isin(np.arange(self.capacities[1]), part.items))

    def reserve(self, user_count: int, item_count: int) -> None:
        """Grow the model's arrays to hold at least `user_count` users and `item_count` items."""
        user_capacity = max(self.capacities[0], compute_capacity(user_count))
        item_capacity = max(self.capacities[1], compute_capacity(item_count))
        if (user_capacity, item_capacity) != self.capacities:
            self.capacities = user_capacity, item_capacity
            self.model.reserve(user_capacity, item_capacity)

    def _get_user_hooks(self) -> UserHooks:
        if not (
            self._user_hooks and self._user_hooks[0] is self.model and self._user_hooks[1].is_up_to_date()
        ):
            self._user_hooks = self.model, UserHooks(self.model)
        return self._user_hooks[1]

    def _reject_unknown_arrays(self, arrays: Arrays) -> None:
        """Raise `InvalidStateError` if the restored model has no field for one of `arrays`."""
        known_keys = {"metadata", "rows", *self.model.snapshot("model.")}
        known_keys.update(self.model.find_discarded_keys(arrays, "model."))
        if unknown_keys := [key for key in arrays if key not in known_keys and arrays[key] is not None]:
            raise InvalidStateError(
                f"this model has no field for the stored arrays {', '.join(unknown_keys)}"
            )

    def _restore_model(self, arrays: Arrays) -> None:
        self.model.reserve(*self.capacities)
        self.model.restore(arrays, "model.")
        self.model.validate(*self.capacities)
        if repaired_keys := self.model.repair_values("model."):
            logging.getLogger("ripieno").warning(
                "Repaired non-finite or out-of-range values in the stored arrays %s.",
                ", ".join(repaired_keys),
            )
