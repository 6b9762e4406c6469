"""Imports and kernels that the fork server preloads, so that forked workers start quickly."""

from importlib import import_module

from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings import Settings

for module in (
    "ripieno.kafka.faust.stage_runner",
    "ripieno.kafka.intake.intake",
    "tests.kafka.support.deployment",
    "tests.kafka.support.reference",
):
    import_module(module)
compile_kernels(Settings(), include_attributes=True)
