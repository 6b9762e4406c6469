"""The interface between a runner and a stage."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from ripieno.pipeline.blocks.codec import Block

Message = tuple[bytes, bytes | None]
"""The key and value of a message on a public topic. A value of None is a tombstone."""

PauseCallback = Callable[[], None] | None
"""A stage that serves reads calls this every few milliseconds, at a point where its state is consistent."""


class StageMode(Enum):
    """The outputs that the stages must produce. Each mode includes the previous ones."""

    EVALUATE = auto()
    """Evaluation metrics only."""
    READ = auto()
    """Recommendations on request."""
    PUBLISH = auto()
    """A published list after every event, and its served recall."""


class StageOutput(NamedTuple):
    """The result of one `Stage.step`."""

    block: Block
    """Sent to every instance of each downstream role."""
    messages: Sequence[Message] = ()
    """Sent to the role's public topic, in this order."""


class Stage(Protocol):
    """A deterministic function of the log: the output depends on the entries, not on the block boundaries.

    A stage is not thread-safe, but its kernels release the GIL.
    """

    def step(self, blocks: Sequence[Block], pause: PauseCallback = None) -> StageOutput:
        """Process `blocks`, the next block of each upstream instance in order, and return the output.

        `pause`, if given, may be called to let reads run during the step.
        """

    def snapshot(self) -> dict[str, np.ndarray]:
        """Return the full state as contiguous numeric arrays. They are views, valid until the next step."""

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load the snapshot `arrays` into a new stage that has the same model settings."""
