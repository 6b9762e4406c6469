"""Configuration of a rating stack. No heavy imports, so that the command's help loads quickly."""

from dataclasses import dataclass

from ripieno.errors import UserError

MEMBERS = ("ubcf", "ibcf", "pop", "content", "pam", "bmf")
STACKERS = ("mean", "linear", "forest", "svm", "network", "boosted")
MAX_LEVELS = 5


@dataclass(frozen=True)
class StackConfig:
    """Options of a rating stack. An unknown member or stacker name raises `UserError`.

    Args:
        members: Names from `MEMBERS`. Empty selects all that the data supports.
        stackers: Model types from `STACKERS`, fitted at each level.
        levels: Number of stacker levels, or None to stop by `threshold`, at `MAX_LEVELS` at most.
        threshold: No level is added once all pairwise correlations in the last one exceed this.
        folds: Number of cross-validation folds for the members.
        timestamps: Whether the stackers get temporal features.
        plain: Use the textbook members: no shrinkage, and a simpler baseline.
        seed: Random seed.
    """

    members: tuple[str, ...] = ()
    stackers: tuple[str, ...] = STACKERS
    levels: int | None = None
    threshold: float = 0.98
    folds: int = 8
    timestamps: bool = True
    plain: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for label, names, valid_names in (
            ("member", self.members, MEMBERS),
            ("stacker", self.stackers, STACKERS),
        ):
            for name in names:
                if name not in valid_names:
                    raise UserError(
                        f"There is no {label} named {name!r}. Choose from {', '.join(valid_names)}."
                    )
