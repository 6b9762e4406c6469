"""Deletion and merging of users across all nested states of a model."""

from collections.abc import Iterator

import numpy as np
from numba.extending import is_jitted

from ripieno.compute.dispatch import MethodTable
from ripieno.compute.kernel import kernel
from ripieno.compute.state import PerUserArray, State
from ripieno.compute.struct import Struct, zero_row


class UserHooks(Struct):
    """Calls the `forget` and `merge_user` hooks of a model's active states.

    Python hooks run before kernel hooks. Within each group, a state precedes its nested states.
    """

    def __init__(self, model: State) -> None:
        self._inactive_states: list[State] = []
        states = list(self._iter_active_states(model))
        self._forget_kernels = MethodTable("forget", np.zeros(0, np.uint32))
        self._merge_kernels = MethodTable("merge_user", 0, 0)
        self._python_hooks = {}
        for name, table in {"forget": self._forget_kernels, "merge_user": self._merge_kernels}.items():
            overriding_states = [
                state for state in states if getattr(type(state), name) is not getattr(State, name)
            ]
            table.bind(state for state in overriding_states if is_jitted(getattr(type(state), name)))
            self._python_hooks[name] = [
                getattr(state, name)
                for state in overriding_states
                if not is_jitted(getattr(type(state), name))
            ]
        arrays = [
            (state.get_field_address(name), array[0].nbytes)
            for state in states
            for name, array in state.iter_saved_fields()
            if isinstance(array, PerUserArray)
        ]
        self._user_arrays = np.array(arrays, np.int64).reshape(-1, 2)
        """The field address and the row size in bytes of each saved `PerUserArray`."""

    def is_up_to_date(self) -> bool:
        """Return False if a state has been activated since this object was created."""
        return not any(state.is_active for state in self._inactive_states)

    def forget_users(self, users: np.ndarray) -> None:
        """Run the `forget` hooks and zero the rows of `users`, so that their indices can be reused."""
        for hook in self._python_hooks["forget"]:
            hook(users)
        self._run_forget_kernels(users)

    def merge_users(self, user: int, visitor: int) -> None:
        """Run the `merge_user` hooks, which merge the data of `visitor` into `user`."""
        for hook in self._python_hooks["merge_user"]:
            hook(user, visitor)
        self._run_merge_kernels(user, visitor)

    def _iter_active_states(self, state: State) -> Iterator[State]:
        if not state.is_active:
            self._inactive_states.append(state)
            return
        yield state
        for _, field in state.iter_saved_fields():
            if isinstance(field, State):
                yield from self._iter_active_states(field)

    @kernel
    def _run_forget_kernels(self, users: np.ndarray) -> None:
        self._forget_kernels.call_all((users,))
        for array in self._user_arrays:
            for user in users:
                zero_row(array[0], user, array[1])

    @kernel
    def _run_merge_kernels(self, user: int, visitor: int) -> None:
        self._merge_kernels.call_all((user, visitor))


@kernel
def replace_user(users: np.ndarray, old_user: int, new_user: int) -> None:
    """Replace each occurrence of `old_user` in `users` with `new_user`, in place."""
    for index in range(len(users)):
        users[index] = new_user if users[index] == old_user else users[index]
