"""Parameter sweeps: a grid of settings, run through the pipeline's stages and compared by paired tests."""
