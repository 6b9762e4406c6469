"""Benchmarks. Run each from the repository root, as `python -m benchmarks.NAME`."""

import os

# All measurements are single-threaded. The libraries read these variables at import time.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
