"""The platform properties that determine floating-point rounding in kernels."""

from importlib.metadata import version

from llvmlite import binding

_VECTOR_BITS = {"avx512f": 512, "avx2": 256}


def get_platform_fingerprint() -> str:
    """Return the Ripieno version, CPU architecture and SIMD width as text.

    Replaying blocks gives bit-identical results on all hosts with the same fingerprint.
    """
    features = binding.get_host_cpu_features()
    vector_bits = next((bits for feature, bits in _VECTOR_BITS.items() if features.get(feature)), 128)
    architecture = binding.get_process_triple().partition("-")[0]
    return f"Ripieno {version('ripieno')} on {architecture} with {vector_bits}-bit vectors"
