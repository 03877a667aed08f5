"""The benchmark for a GPU, which needs no network, no Ray and no model cache. See docs/gpu.md."""
