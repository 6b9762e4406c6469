"""Factor models for the nodes. `LEARNERS` maps each value of `model.learner` to its class."""

from ripieno.models.learners.isgd import IsgdLearner
from ripieno.models.learners.learner import Learner
from ripieno.models.learners.sequence_learner import SequenceLearner
from ripieno.models.learners.set_learner import SetLearner

LEARNERS: dict[str, type[Learner]] = {"isgd": IsgdLearner, "sequence": SequenceLearner, "taste": SetLearner}
