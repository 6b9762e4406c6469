"""Compiles the kernels at start-up, so that no worker stalls on compilation after joining its group."""

import logging
from importlib import import_module
from typing import Any

import numpy as np
from numba.core import event

from ripieno.models.tables.bitsets import BITSET_WORD, set_bits
from ripieno.pipeline.blocks.entries import AliasUser, ForgetUser, InputEvent, ItemUpdate, UserUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings


class _CompileListener(event.Listener):
    """Logs one notice when the first kernel is not in the cache."""

    has_warned = False

    def on_start(self, _: Any) -> None:
        if not self.has_warned:
            self.has_warned = True
            logging.getLogger("ripieno").warning("Compiling the model. This takes a minute or two, once.")

    def on_end(self, _: Any) -> None:
        pass


def compile_kernels(settings: Settings, include_attributes: bool = False) -> None:
    """Load or compile the kernels for `settings`, by running a few entries through a small model.

    With `include_attributes`, also load the code for attributes and re-ranking, which takes seconds.
    """
    model = settings.model.model_copy(update={"nodes": 1, "memberships": None})
    with event.install_listener("numba:compile", _CompileListener()):
        runner = Runner(Settings(model=model), StageMode.PUBLISH)
        runner.feed_entries(
            [
                ItemUpdate("a", "A title", ("c",), embedding=(1.0,)),
                InputEvent("u", "a", 0),
                InputEvent("u", "b", 0),
                InputEvent("v", "a", 0),
            ]
        )
        if include_attributes:
            runner.feed_entries([UserUpdate("u", {"age": 1.0}), InputEvent("u", "c", 0)])
        for explain in (False, True):
            runner.ranker.service.recommend("v", Request(explain=explain))
        if include_attributes:
            _warm_up_reranking(runner)
        runner.ranker.service.find_similar("a", Request(explain=True))
        runner.feed_entries([AliasUser("u", "v"), ForgetUser("u")])


def _warm_up_reranking(runner: Runner) -> None:
    """Import Polars without calling it, since a process that has called it cannot be forked."""
    import_module("ripieno.pipeline.planning.columns")
    set_bits(np.zeros(1, BITSET_WORD), np.array([1]), np.array([True]))
    runner.feed_entries([ItemUpdate("b", parent="p")])
    runner.ranker.service.recommend_for_cart(["a"], Request(user="v"))
    runner.ranker.service.recommend("v", Request(candidates=["a", "z"]))
