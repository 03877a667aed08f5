"""The GPU's benchmark, which needs no network, no Ray and no model cache. See docs/gpu.md."""
