"""The pipeline: blocks, the stages that process them, and the single-process runner."""
