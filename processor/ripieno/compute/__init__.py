"""The runtime that the models are written in: compiled kernels, their state, and SIMD arithmetic."""
